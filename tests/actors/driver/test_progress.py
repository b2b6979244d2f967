"""What a run shows while it trains, and which of its rounds it keeps."""

import shutil

import pytest
import torch

from t2spo_ray.config import ModelConfig
from t2spo_ray.errors import ConfigError, ModelError
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.hub import fetch_policy
from t2spo_ray.modeling.policy import load_policy
from t2spo_ray.monitoring.metrics import warnings
from t2spo_ray.runs.episode_file import read_episodes
from t2spo_ray.runs.folder import RunFolder
from tests.commands import ROOT, command, metrics, refusal, results, t2spo
from tests.own_code import BRIEF, game, rows, train, write

pytestmark = pytest.mark.slow

PEAKED = """
import pathlib
round = len([*pathlib.Path(__file__).parent.glob("run/episodes/train-*")])
score = sum(map(ord, action)) if "train" in self.task else [1, 0, 3, 3, 2, 0, 4][round]
return Observation("", reward=score, done=True)
"""
EVERY_ROUND = ["run.rounds=6", "eval.every=1", "rollout.temperature=2", "learner.lr=1e-2"]


def test_the_best_round_is_saved_between_checkpoints_and_a_run_stops_when_it_is_long_past(policy, tmp_path):
    run = tmp_path / "run"
    settings = [*game(tmp_path, PEAKED), *EVERY_ROUND, "learner.lora.rank=2", "run.keep_checkpoints=1"]
    output = train(policy, tmp_path, *settings, "eval.patience=3")
    assert [line["eval/score"] for line in metrics(run)] == [1, 0, 3, 3, 2, 0]
    assert RunFolder(run).checkpoints() == [2, 5] and "stopped early" in output
    caveat = "the best is round 2, with score 3.000 on test. That split chose it, so this is no test score"
    assert caveat in output and caveat in command("export", run, tmp_path / "best", "--best")
    assert caveat in command("eval", run, "--best", f"run.dir={tmp_path}/scored")
    assert metrics(tmp_path / "scored")[0]["round"] == 2
    assert "stopped early" in train(policy, tmp_path, *settings, "run.resume=true") and len(metrics(run)) == 6
    train(policy, tmp_path, *settings, "run.resume=true", "eval.patience=4")
    assert RunFolder(run).checkpoints() == [6]


def test_a_validation_file_chooses_and_neither_it_nor_the_test_file_is_trained_on(policy, tmp_path):
    prompts = {"train": "abc", "valid": "b", "test": "c"}
    files = {
        split: rows(tmp_path / f"{split}.jsonl", *({"prompt": each} for each in texts))
        for split, texts in prompts.items()
    }
    first = write(tmp_path / "a.py", "def right(row, reply): return row['prompt'] == 'a'")
    second = write(tmp_path / "b.py", "def tidy(row, reply): return True\ndef cost(row, reply): return 3")
    settings = [f"env.reward=[{first}:right,{second}:tidy,{second}:cost]", "env.reward_weights=[2,0.5,-1]"]
    output = train(
        policy, tmp_path, *settings, *(f"env.tasks.{split}={file}" for split, file in files.items()), "eval.every=1"
    )
    played = {
        file.stem: {each.assignment.task for each in read_episodes(file)[0]}
        for file in tmp_path.glob("run/episodes/*1.*")
    }
    assert played == {"train-000001": {"train:1"}, "eval-000001": {"valid:1"}}
    assert "on valid" in output and f"t2spo eval {tmp_path}/run --best eval.split=test" in output
    line = metrics(tmp_path / "run")[1]
    keys = ["score", "success", "info_right", "info_tidy", "info_cost"]
    assert [[line[f"{phase}/{key}"] for key in keys] for phase in ("train", "eval")] == [
        [-0.5, 1, 1, 1, 3],
        [-2.5, 0, 0, 1, 3],
    ]
    assert "for each of env.reward's 3" in refusal(
        "train", "agent", *settings, f"env.tasks.train={files['train']}", "env.reward_weights=[1]"
    )
    assert "different names" in refusal("train", "agent", "env.reward=[a.py:f,b.py:f]")


HALF_TIE = "return Observation('', reward=-1 if self.task[-1] in '01' else sum(map(ord, action)), done=True)"


def test_groups_that_tie_are_replaced_also_after_a_resume_and_the_score_is_of_the_first_draw(policy, tmp_path):
    settings = [*game(tmp_path, HALF_TIE), "rollout={temperature: 5, group_size: 4}"]
    train(policy, tmp_path / "plain", *settings)
    settings.append("rollout.refills=20")
    train(policy, tmp_path / "whole", *settings, "run.rounds=2")
    train(policy, tmp_path / "parts", *settings)
    train(policy, tmp_path / "parts", *settings, "run.rounds=2", "run.resume=true")
    plain, whole, parts = (results(metrics(tmp_path / name / "run"))[1:] for name in ("plain", "whole", "parts"))
    assert whole == parts and whole[0]["train/refilled_groups"] >= 2
    assert (whole[0]["train/score"], whole[0]["train/tied_groups"]) == (plain[0]["train/score"], 0.5)
    episodes, _ = read_episodes(tmp_path / "whole/run/episodes/train-000001.parquet")
    assert [each.assignment.group for each in episodes] == [group for group in range(4) for _ in range(4)]
    assert all(len({each.score for each in episodes[at : at + 4]}) > 1 for at in range(0, 16, 4))


def test_the_terminal_has_headed_columns_an_episode_and_a_cure_and_tensorboard_has_every_round(policy, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = [
        *game(tmp_path, "return Observation('No.\\x1b[2J', success=False)"),
        "run.tensorboard=true",
        "run.rounds=3",
    ]
    output = train(policy, tmp_path, *settings, "rollout.refills=1")
    lines = [line.split() for line in output.splitlines()]
    headings = ["round", "score", "success", "tied", "groups", "malformed", "cut", "off", "seconds", "time", "left"]
    assert lines.count(headings) == 2 and [line[:4] for line in lines if line[:1] == ["3"]] == [
        ["3", "0.000", "0%", "100%"]
    ]
    assert output.count("Most fail: begin with SFT") == output.count("an episode of train") == 1
    assert "  | <|im_start|>user\n  | Go.<|end|>\n  | <|im_start|>assistant\n  > " in output
    assert output.count("  | Go.") == output.count("  | No.\\x1b[2J") == 1

    (tmp_path / "run/metrics.jsonl").open("a").write('{"round": 4, "train/tied_groups": 0}\n')  # a round that is undone
    train(policy, tmp_path, *settings, "run.resume=true", "run.rounds=4")
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [(each.step, each.value) for each in events.Scalars("train/tied_groups")] == [(n, 1) for n in (1, 2, 3, 4)]
    assert {*events.Tags()["scalars"]} == {key for line in metrics(tmp_path / "run") for key in line} - {"round"}


def test_each_warning_has_the_cure_for_its_case():
    assert not warnings({"train/tied_groups": 0.5, "train/malformed": 0.5})
    assert "warmstart.data" in warnings({"train/malformed": 0.6})["train/malformed"]
    assert "harder tasks" in warnings({"eval/tied_groups": 0.9, "eval/success": 0.95})["eval/tied_groups"]
    assert "tell replies apart" in warnings({"train/tied_groups": 0.9})["train/tied_groups"]


def test_an_adapter_is_a_model_so_that_one_stage_can_follow_another(policy, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "cache"), raising=False)
    settings = [*game(tmp_path, HALF_TIE), "rollout.temperature=5", "learner={lr: 1e-2, lora: {rank: 2}}"]
    base = shutil.copytree(policy, tmp_path / "base")
    train(base, tmp_path / "first", *settings)
    command("export", tmp_path / "first/run", adapter := tmp_path / "adapter")
    command("export", tmp_path / "first/run", tmp_path / "merged", "--merge")
    train(adapter, tmp_path / "second", *settings)
    command("export", tmp_path / "second/run", tmp_path / "start", "--round=0")
    start, merged, before = (load_policy(tmp_path / name, "cpu").state_dict() for name in ("start", "merged", "base"))
    assert all(torch.equal(start[name], merged[name]) for name in start)
    assert not all(torch.equal(start[name], before[name]) for name in start)
    folder = fetch_policy(ModelConfig(name=str(adapter))).folder
    assert folder.is_relative_to(tmp_path) and "<tools>" in Chat.load(folder).tokenizer.chat_template
    with pytest.raises(ConfigError, match=r"is an adapter too.*Add --merge"):
        command("export", tmp_path / "second/run", tmp_path / "again")
    shutil.rmtree(base)
    with pytest.raises(ModelError, match=r"base_model_name_or_path in .*adapter_config.json: there is no folder"):
        command("train", "agent", *BRIEF, *settings, f"model.name={adapter}", f"run.dir={tmp_path}/third")


@pytest.mark.parametrize(("setting", "remedy"), [("algorithm.name=grop", "grpo"), ("env.name=gim:Taxi-v4", "mean gym")])
def test_a_mistyped_name_is_refused_before_the_slow_imports(setting, remedy):
    result = t2spo("train", "agent", setting, python=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert remedy in result.stderr.splitlines()[-1] and "typer" in imported
    assert not imported & {"torch", "ray", "transformers", "sklearn", "wandb"}


def test_play_shows_the_prompts_of_an_environment_with_tools(monkeypatch):
    monkeypatch.chdir(ROOT)
    typed = 'sql(query="SELECT 1 + 1")\nParis\n'
    output = command("play", "examples/sql/env.yaml", "env.system=Be brief.", "--prompts", input=typed)
    parts = [
        '[tool schema]\n{"type": "function", "function": {"name": "sql"',
        "[system]\nBe brief.",
        "[user]\nIn which",
        "[tool]\n[[2]]",
    ]
    assert [output.count(part) for part in parts] == [1] * 4
