"""Data in the forms that people have it in."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import envs
from actors.rollout.demonstrations import read_demonstrations
from envs.rows import read_rows
from t2spo_ray.config.loading import load_config
from t2spo_ray.errors import ConfigError, DataError
from tests.own_code import game, group, rows

MIXED = [
    {"answer": [2, 3], "more": {"a": 1}},
    {"answer": "tin", "more": {"a": "x"}},
    {"answer": {"from": 1}, "more": {"a": [1]}},
]
ASKED = {"role": "user", "content": "Legs?"}


def test_a_dataset_of_mixed_json_gives_the_rows_of_its_file(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ours/quiz").mkdir(parents=True)
    rows(tmp_path / "ours/quiz/train.jsonl", *MIXED)
    assert read_rows("key", "ours/quiz", dict) == MIXED
    datasets.load_dataset("ours/quiz", split="train").to_parquet("quiz.parquet")
    assert read_rows("key", "quiz.parquet", dict) == MIXED


def test_a_parquet_map_is_a_dict(tmp_path):
    pq.write_table(pa.table({"m": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8()))}), tmp_path / "a.parquet")
    assert read_rows("key", str(tmp_path / "a.parquet"), dict) == [{"m": {"a": 1}}]


@pytest.mark.parametrize("title", ["Spring quiz,\n", "Spring quiz\n", "Spring quiz,\n,\n", "Spring quiz,2026\n"])
def test_a_title_above_a_csv_header_is_named(tmp_path, title):
    (tmp_path / "quiz.csv").write_text(title + "prompt,answer\nLegs?,8\n")
    config = load_config(
        "agent", [*game(tmp_path, "pass", first="task['prompt']"), f"env.tasks.train={tmp_path}/quiz.csv"]
    )
    with pytest.raises((ConfigError, DataError), match=r"quiz\.csv.*Spring quiz"):
        envs.load(config.env).checked_tasks("train")


def test_a_member_of_a_mix_keeps_the_other_keys_of_a_section():
    config = load_config(None, ["env.generator.eval_games=3", "env.mix={a: {generator: {objects: 4}}}"])
    generator = config.env.members()["a"].generator
    assert (generator.eval_games, generator.objects) == (3, 4)


def test_an_environments_messages_may_have_parts_of_text_only(tmp_path):
    def played(part):
        first = f"'', messages=[{ {'role': 'user', 'content': [part]} }]"
        return group(game(tmp_path, "return Observation('', done=True)", first=first), ["a"])[0]

    plain = group(game(tmp_path, "return Observation('', done=True)", first="'Legs?'"), ["a"])[0]
    assert played({"type": "text", "text": "Legs?"}).steps[0].prompt.tolist() == plain.steps[0].prompt.tolist()
    with pytest.raises(ConfigError, match="content is not text"):
        played({"type": "audio"})


def taught(folder, *messages, **more):
    return read_demonstrations(str(rows(folder / "talks.jsonl", {"messages": [ASKED, *messages], **more})))


def test_a_reply_of_weight_0_is_only_context(tmp_path):
    wrong, right = {"role": "assistant", "content": "Nine."}, {"role": "assistant", "content": "Eight."}
    (only,) = taught(tmp_path, wrong | {"weight": 0}, ASKED, right | {"weight": 1})
    assert (only.messages, only.reply) == ([ASKED, wrong, ASKED], right)
    with pytest.raises(DataError, match="weight"):
        taught(tmp_path, wrong | {"weight": 0.5})


def test_the_older_function_call_is_taught_as_a_tool_call(tmp_path):
    function = {"name": "count", "arguments": json.dumps({"what": "legs"})}
    result, last = {"name": "count", "content": "8"}, {"role": "assistant", "content": "Eight."}
    older = [{"role": "assistant", "content": None, "function_call": function}, result | {"role": "function"}, last]
    newer = [{"role": "assistant", "tool_calls": [{"function": function}]}, result | {"role": "tool"}, last]
    tools = [{"type": "function", "function": {"name": "count"}}]
    assert taught(tmp_path, *older, functions=[{"name": "count"}]) == taught(tmp_path, *newer, tools=tools)
    with pytest.raises(DataError, match="no `content`"):
        taught(tmp_path, {"role": "assistant", "calls": [function]})
