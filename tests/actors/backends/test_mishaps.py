"""Ordinary mishaps in a whole run: no finished round is lost, and one bad episode ends nothing."""

import os
import shutil
import signal
import sys

import pytest

from actors.driver import launch, preflight
from t2spo_ray.errors import ConfigError, T2spoError
from t2spo_ray.runs.episode_file import read_episodes
from t2spo_ray.runs.folder import RunFolder
from tests.commands import ROOT, environment, metrics, results, started
from tests.helpers import SMALL, lessons, small
from tests.servers import until

ENV = """
import enum, os, sys, time
from pathlib import Path
from envs import Observation, Prompter

class Word(enum.StrEnum):
    LOOK = "look"
    HELP = "help"

def first(times, counts={}):
    counts[times] = counts.get(times, 0) + 1
    return counts[times] <= times

class Moody:
    blocking = BLOCKING

    def __init__(self, data=None):
        self.at = 0

    def tasks(self, split):
        return [f"{split}-{number}" for number in range(4)]

    def reset(self, task):
        self.task, self.at = task, 0
        return Observation("Look.", [*Word])

    def step(self, action):
        self.at += 1
        STEP
        done = self.at == 3
        return Observation(f"{action} {self.at}", [*Word], done=done, success=done and action == "look")

    def expert(self):
        return "look"
"""
RUN = ["run.ray=false", "run.rounds=3", "wandb.mode=disabled", "warmstart.steps=0", "eval.every=0", "rollout.tasks=4"]
RUN += ["algorithm.name=t2spo-graph", "estimator.name=knn", "estimator.min_support=2", "rollout.temperature=9"]


@pytest.fixture
def setting(policy, tmp_path):
    def options(step="pass", more="", blocking=False):
        (tmp_path / "moody.py").write_text(
            ENV.replace("STEP", step).replace("BLOCKING", str(blocking)) + more + f"# {tmp_path}"
        )
        return [*RUN, f"model.name={policy}", f"env.name={tmp_path}/moody.py", f"run.dir={tmp_path}/run"]

    return options


def train(*options):
    return metrics(launch.train(small(*options)))


FAILING = """
import os
from dataclasses import replace
from t2spo_ray.method.graph import T2SPOGraph

class Failing(T2SPOGraph):
    def history_labels(self, batch):
        self.fail("score", batch)
        return super().history_labels(batch)

    def advantages(self, batch):
        self.fail("update", batch)
        found = super().advantages(batch)
        return replace(found, per_step=found.per_step * (float("nan") if self.is_due("nan", batch) else 1))

    def is_due(self, phase, batch):
        return os.environ.get("FAIL_IN") == phase and batch.episodes[0].assignment.round == 3

    def fail(self, phase, batch):
        if self.is_due(phase, batch):
            raise ZeroDivisionError
"""


@pytest.mark.parametrize("phase", ["rollout", "score", "update", "nan"])
def test_an_error_saves_the_last_whole_round_and_the_resumed_run_is_the_unbroken_one(
    setting, tmp_path, monkeypatch, phase
):
    (tmp_path / "failing.py").write_text(FAILING)
    third = f'os.environ.get("FAIL_IN") == "rollout" and Path("{tmp_path}/run/episodes/train-000002.parquet").exists()'
    options = setting(f'if {third}: return Observation("", reward=float("nan"))')
    options += [f"algorithm.name={tmp_path}/failing.py:Failing", "learner.minibatch=4"]
    unbroken = train(*options, f"run.dir={tmp_path}/unbroken")
    monkeypatch.setenv("FAIL_IN", phase)
    with pytest.raises((T2spoError, ZeroDivisionError)):
        train(*options)
    assert RunFolder(tmp_path / "run").latest().round == 2
    monkeypatch.delenv("FAIL_IN")
    assert results(train(*options, "run.resume=true")) == results(unbroken)


@pytest.mark.parametrize(
    ("step", "blocking"),
    [
        ("1 / 0", False),
        ("sys.exit()", False),
        ("sys.exit()", True),
        ("next(iter([]))", True),
        ("time.sleep(60)", False),
        ("time.sleep(60)", True),
    ],
)
def test_a_task_that_keeps_failing_is_set_aside_and_named_with_its_line(setting, tmp_path, caplog, step, blocking):
    options = setting(f'if self.task == "train-1": {step}', blocking=blocking)
    (_, line) = train(*options, "run.rounds=1", "rollout.group_size=2", "rollout.retries=1", "rollout.hang_seconds=0.5")
    assert (line["train/episodes"], line["train/set_aside"]) == (6, 2)
    assert "set aside: the environment crashed 2 times on train-1" in caplog.text
    assert "moody.py, line 29" in caplog.text or (blocking and "hang_seconds=0.5" in caplog.text)


def test_too_many_failing_tasks_stop_the_run(setting):
    with pytest.raises(T2spoError, match=r"(?s)ZeroDivisionError.*12 of 16 episodes .* rollout\.max_set_aside=0\.5"):
        train(*setting('if self.task != "train-1": 1 / 0'))


def test_a_constructor_or_close_that_raises_is_outlived(setting):
    more = """
    def __init__(self, calls=[]):
        calls.append(1)
        assert len(calls) not in (5, 6)

    def close(self):
        assert not hasattr(self, "stepped")
"""
    (_, line) = train(*setting("self.stepped = 1; assert not first(2)", more), "run.rounds=1")
    assert (line["train/episodes"], line["train/set_aside"]) == (16, 0)


def test_the_warm_start_retries_and_sets_aside(setting, caplog):
    shown = lessons(small(*setting('assert not first(2) and self.task != "train-1"'), "warmstart.episodes=4"))
    assert sorted(each.task for each in shown) == sorted(["train-0", "train-2", "train-3"] * 3)
    assert "set aside: the environment crashed on train-1" in caplog.text


def test_a_prompt_that_outgrows_the_limit_cuts_its_episode_off(setting, tmp_path, capsys):
    options = setting('if self.task == "train-1": return Observation("look " * 999, [*Word])')
    (_, line) = train(*options, "run.rounds=1", "algorithm.name=ppo")
    episodes, _ = read_episodes(tmp_path / "run/episodes/train-000001.parquet")
    assert {(len(each.steps), each.ending) for each in episodes if each.assignment.task == "train-1"} == {
        (1, "truncated")
    }
    assert line["train/overflowed"] == 0.25
    assert "25% of episodes were cut off" in capsys.readouterr().out


def test_an_error_in_the_prompter_is_not_blamed_on_the_task(setting):
    more = "\n    class prompter(Prompter):\n        def scene(self, text):\n            return {}[text]\n"
    with pytest.raises(ConfigError, match=r"prompter raised KeyError.*moody\.py, line 38"):
        train(*setting(more=more))


def test_a_run_that_cannot_learn_is_warned(setting, capsys):
    more = (
        "\n    def reset(self, task):\n        self.at = 0\n        return Observation(os.urandom(4).hex(), [*Word])\n"
    )
    train(*setting('return Observation("", reward=1, done=True)', more), "run.rounds=1")
    said = capsys.readouterr().out
    assert ("start differently" in said, "only success is learned from" in said) == (True, True)
    assert "none to be compared with" in preflight.warnings(small("rollout.group_size=1"))[0]
    assert not preflight.warnings(small("rollout.group_size=1", "algorithm.name=ppo"))


def test_sigterm_ends_a_run_whose_step_hangs_with_a_checkpoint(setting, tmp_path):
    second = f'Path("{tmp_path}/run/episodes/train-000001.parquet").exists()'
    options = setting(f'if {second}: Path("{tmp_path}/hung").touch(); time.sleep(999)')
    with started(
        [sys.executable, "-m", "t2spo_ray", "train", *SMALL, *options], tmp_path / "log", env=environment()
    ) as job:
        until(lambda: (tmp_path / "hung").exists() or job.poll() is not None)
        os.kill(job.pid, signal.SIGTERM)
        assert job.wait(60) == 143
    assert RunFolder(tmp_path / "run").latest().round == 1


def test_a_resume_keeps_the_users_files_and_refuses_what_would_corrupt_or_erase_the_run(setting, tmp_path):
    (data := tmp_path / "tasks.txt").write_text("one")
    run, options = tmp_path / "run", [*setting(), f"env.data={data}", "run.resume=true"]
    train(*options, "run.rounds=1")
    (mine := [run / "episodes/train-000003.csv", run / "checkpoints/round-000004.bak"])[0].touch()
    mine[1].mkdir()
    assert len(train(*options, "run.rounds=2", "env.window=1")) == 3
    assert all(path.exists() for path in mine)
    with pytest.raises(ConfigError, match=r"algorithm\.feedback was"):
        train(*options, "algorithm.feedback=score")
    data.write_text("two")
    with pytest.raises(ConfigError, match=r"what env\.data names has other content"):
        train(*options)
    shutil.move(run / "checkpoints", tmp_path / "elsewhere")
    with pytest.raises(ConfigError, match="had checkpoints and now has none"):
        train(*options)
    assert (len(metrics(run)), len(RunFolder(run).played("train"))) == (3, 2)


def test_the_checks_before_a_run_and_its_warm_start_outlive_a_flaky_constructor_and_close(setting):
    flaky = """
    built = []
    def __init__(self):
        self.built.append(1)
        if len(self.built) % 2:
            raise OSError("busy")
    def close(self):
        raise OSError("gone")
"""
    lines = train(*setting(more=flaky), "warmstart.steps=1", "warmstart.episodes=2", "eval.every=1", "run.rounds=1")
    assert [line["eval/episodes"] for line in lines] == [4, 4]


def test_the_checks_before_a_run_outlive_a_first_reset_that_raises(setting):
    flaky = """
    resets, steady = [], reset
    def reset(self, task):
        self.resets.append(1)
        if len(self.resets) == 1:
            raise OSError("busy")
        return self.steady(task)
"""
    assert train(*setting(more=flaky), "warmstart.steps=1", "warmstart.episodes=2", "run.rounds=1")


def test_one_long_demonstration_does_not_end_the_warm_start(setting, caplog):
    options = setting('if self.task == "train-0" and self.at == 1: return Observation("on " * 999, [*Word])')
    assert train(*options, "warmstart.steps=1", "warmstart.episodes=4", "run.rounds=1")[-1]["train/overflowed"] == 0.25
    assert "left out as over rollout.max_prompt_tokens, the first on train-0" in caplog.text


def test_passing_faults_change_no_demonstration(tmp_path):
    unruly = [f"env.name={ROOT}/benchmarks/unruly.py", "warmstart.mistakes=0.2", "rollout.retries=8"]
    assert lessons(small(*unruly, f"env.options.book={tmp_path}")) == lessons(small(*unruly))
    assert {"constructor", "raises", "close"} <= {path.name.partition("-")[0] for path in tmp_path.iterdir()}
