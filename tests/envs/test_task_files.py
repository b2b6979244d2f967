import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import envs
from actors.rollout.splits import Splits
from envs.rows import read_rows
from t2spo_ray.config.loading import load_config
from t2spo_ray.errors import ConfigError, DataError
from tests.chats import play_config

ROWS = [{"prompt": 'Say "007",\nplease', "answer": "007"}, {"prompt": "说 2020-01-01", "answer": "2020-01-01"}]
REWARD = """
from envs import Outcome

def exact(row, reply):
    return reply == row["answer"]

async def partial(row, reply):
    return 0.5

def told(row, reply):
    return Outcome(-2, True, {"length": len(reply)})

def silent(row, reply):
    pass
"""


def save(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, rows[0], quoting=csv.QUOTE_ALL)
            writer.writeheader()
            writer.writerows(rows)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    return read_rows("key", str(path), dict)


def prompts(folder, train, test=ROWS[1:], function="exact", more=()):
    (folder / "reward.py").write_text(f"{REWARD}# {folder}")
    files = [f"env.tasks.train={save(folder / 'a.jsonl', train)}", f"env.tasks.test={save(folder / 'b.csv', test)}"]
    return load_config("agent", [*files, f"env.reward={folder}/reward.py:{function}", "rollout.retries=0", *more])


TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r\0"))


@given(st.lists(st.fixed_dictionaries({"prompt": TEXT.filter(str.strip), "answer": TEXT}), min_size=1, max_size=5))
def test_every_format_gives_the_rows_that_were_saved(tmp_path_factory, rows):
    folder = tmp_path_factory.mktemp("rows")
    for suffix in ("jsonl", "csv", "parquet"):
        assert read(save(folder / f"rows.{suffix}", rows)) == rows


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_file_as_windows_saves_it_gives_the_same_rows(tmp_path, suffix):
    text = save(tmp_path / f"clean.{suffix}", ROWS).read_text(encoding="utf-8")
    (tmp_path / f"saved.{suffix.upper()}").write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").encode("utf-8-sig"))
    assert read(tmp_path / f"saved.{suffix.upper()}") == ROWS


def test_a_space_after_a_comma_is_no_part_of_a_cell(tmp_path):
    (tmp_path / "typed.csv").write_text('prompt, answer,\nWhy?, "a, b",\n,,\n')
    assert read(tmp_path / "typed.csv") == [{"prompt": "Why?", "answer": "a, b"}]


def test_parquet_gives_a_nested_value_only_its_own_keys(tmp_path):
    rows = [{"call": {"a": 1}, "note": None}, {"call": {"b": 2}, "note": "x"}]
    assert read(save(tmp_path / "rows.parquet", rows)) == rows


def test_a_dataset_is_read_by_its_name_and_the_keys_split(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets", reason="datasets is not installed")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner/name").mkdir(parents=True)
    save(tmp_path / "owner/name/train.parquet", ROWS)
    save(tmp_path / "owner/name/test.parquet", ROWS[:1])
    assert read_rows("key", "owner/name", dict, "test") == ROWS[:1]
    assert read_rows("key", "owner/name::train", dict, "test") == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"a": 1}\n\n{"a": 1,}\n', "a.jsonl, line 3: trailing comma"),
        ("a.jsonl", b'{"a": 1}\n[1]\n', "line 2: each line must be one JSON object"),
        ("a.jsonl", '{"a": 1}'.encode("utf-16"), "not UTF-8"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.csv", b'a,b\n"1\n1",2\n3\n', "line 4: it has 1 cells, and the header has 2"),
        ("a.csv", b'a,b\n1,"2\n3,4\n', "line 2: unexpected end of data"),
        ("a.csv", b"a;b\n1;2\n", "separated by commas"),
        ("a.csv", b"a,a\n1,2\n", "two columns are named 'a'"),
        ("a.parquet", b"text", "a.parquet: .*Parquet"),
        ("a.xlsx", b"", "name a .jsonl, .csv or .parquet file"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "?"}, r"line 2: `prompt` must be .* \['question'\]"),
        ({"prompt": " "}, "line 2: `prompt` must be"),
        ({"prompt": [{"role": "human", "content": "?"}]}, "line 2: messages.0.role"),
        ({"prompt": [{"role": "assistant", "content": "!"}]}, "line 2: the last message"),
    ],
)
def test_a_row_without_a_prompt_is_refused_before_the_run(tmp_path, row, message):
    config = prompts(tmp_path, [ROWS[0], row])
    with pytest.raises(DataError, match=message):
        Splits.of(envs.load(config.env), config)


def test_a_row_in_both_files_is_only_held_out(tmp_path):
    config = prompts(tmp_path, [dict(reversed(ROWS[1].items())), ROWS[0]])
    splits = Splits.of(envs.load(config.env), config)
    assert (splits.train, splits.held_out) == (["train:2"], ["test:1"])


@pytest.mark.parametrize(
    ("function", "scores", "successes"),
    [("exact", [1, 0], [True, False]), ("partial", [0.5, 0.5], [False, False]), ("told", [-2, -2], [True, True])],
)
def test_a_reward_function_scores_the_reply_to_a_rows_prompt(tmp_path, function, scores, successes):
    config = prompts(tmp_path, ROWS, function=function, more=["rollout.concurrency=1"])
    episodes, engine = play_config(config, ["007", "7"], ["train:1"] * 2)
    shown = engine.chat.tokenizer.decode(engine.requests[0].prompt.ids)
    assert shown == f"<|im_start|>user\n{ROWS[0]['prompt']}<|end|>\n<|im_start|>assistant\n"
    assert [episode.score for episode in episodes] == scores
    assert [episode.success for episode in episodes] == successes


def test_a_reward_function_that_returns_nothing_stops_the_run(tmp_path):
    with pytest.raises(ConfigError, match=r"env\.reward.* gave a reward that is no finite number"):
        play_config(prompts(tmp_path, ROWS, function="silent"), ["007"], ["train:1"])


def test_a_prompt_of_messages_is_shown_as_that_chat_and_its_row_gives_the_type(tmp_path):
    turns = [("system", "Be brief."), ("user", "1?"), ("assistant", "2"), ("user", "3?")]
    row = {"prompt": [{"role": role, "content": text} for role, text in turns], "answer": "4", "task_type": "count"}
    (episode,), engine = play_config(prompts(tmp_path, [row], more=["env.system=Unused."]), ["4"], ["train:1"])
    shown = "".join(f"<|im_start|>{role}\n{text}<|end|>\n" for role, text in turns)
    assert engine.chat.tokenizer.decode(engine.requests[0].prompt.ids) == f"{shown}<|im_start|>assistant\n"
    assert (episode.success, episode.task_type) == (True, "count")


OWN = {
    "environment": """
from envs import Observation
class Own:
    def task_type(self, row): return row["answer"]
    def reset(self, row):
        self.answer = row.pop("answer")
        return Observation(row["prompt"])
    def step(self, action): return Observation("", done=True, success=self.answer in action)
""",
    "agent": """
from openai import OpenAI
class Own:
    def task_type(self, row): return row["answer"]
    def run(self, row, endpoint):
        client = OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        found = client.chat.completions.create(model="m", messages=[{"role": "user", "content": row["prompt"]}])
        return row.pop("answer") in found.choices[0].message.content
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", OWN)
def test_each_episode_of_a_class_gets_its_own_copy_of_the_row(tmp_path, kind):
    (tmp_path / "own.py").write_text(OWN[kind])
    settings = [f"env.name={tmp_path}/own.py", f"env.tasks.train={save(tmp_path / 'a.parquet', ROWS)}"]
    episodes, _ = play_config(load_config("agent", settings), ["<action>007</action>"], ["train:1"] * 2 + ["train:2"])
    assert [(each.success, each.task_type) for each in episodes] == [(True, "007")] * 2 + [(False, "2020-01-01")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("env.tasks.train=a.csv", "needs env.reward"),
        ("env.reward=a.py:f", "go together"),
        ("env.reward=a.py env.tasks.train=a.csv", "as FILE.py:FUNCTION"),
        ("env.reward=a.py:f env.tasks.train=a.csv env.name=b.py", "only one of"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        load_config("agent", settings.split())
