"""Ordinary mishaps in a whole run: no finished round is lost, and one bad episode ends nothing."""

import asyncio
import json
import os
import re
import shutil
import signal
import sys
from contextlib import chdir

import pytest

from actors.driver import launch, preflight
from t2spo_ray.errors import ConfigError, T2spoError
from t2spo_ray.runs.episode_file import read_episodes, read_steps
from t2spo_ray.runs.folder import RunFolder
from tests.commands import ROOT, command, environment, metrics, results, started, t2spo
from tests.helpers import SMALL, lessons, small, steps
from tests.servers import until

pytestmark = pytest.mark.slow

ENV = """
import enum, os, sys, time
from pathlib import Path
from envs import Observation, Prompter, TransientError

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
RUN += ["rollout.temperature=9"]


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
    options += [f"algorithm.name={tmp_path}/failing.py:Failing", "learner.minibatch=4", "estimator.min_support=2"]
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
        ("os._exit(0)", True),
        ("next(iter([]))", True),
        ("raise __import__('asyncio').CancelledError", False),
    ],
)
def test_a_step_that_raises_on_an_action_is_a_stored_failure_and_trains_as_worse(setting, tmp_path, step, blocking):
    options = setting(f'if action == "help" and self.at == 2: {step}', blocking=blocking)
    (_, line) = train(*options, "run.rounds=1", "algorithm.name=grpo")
    episodes, _ = read_episodes(file := tmp_path / "run/episodes/train-000001.parquet")
    crashed = [each for each in episodes if each.error]
    assert (line["train/episodes"], line["train/set_aside"], line["train/errors"]) == (16, 0, len(crashed))
    assert {(each.ending, len(each.steps), each.steps[-1].action) for each in crashed} == {("failure", 2, "help")}
    assert all('moody.py", line 29' in each.error for each in crashed)
    assert max(row["advantage"] for row in read_steps(file).to_pylist() if row["error"]) < 0


def test_an_error_in_nearly_every_episode_stops_the_run_with_its_traceback(setting):
    with pytest.raises(T2spoError, match=r'(?s)16 of 16 episodes ended in an error.*moody\.py", line 29.*ZeroDivision'):
        train(*setting("1 / 0"))


def test_an_exit_outside_an_episode_saves_the_run_and_is_no_success(setting, tmp_path):
    (tmp_path / "failing.py").write_text(FAILING.replace("raise ZeroDivisionError", "os._exit(0)"))
    result = t2spo("train", *SMALL, *setting(), f"algorithm.name={tmp_path}/failing.py:Failing", FAIL_IN="update")
    assert (result.returncode, "exited before the run had finished" in result.stderr) == (1, True)
    assert RunFolder(tmp_path / "run").latest().round == 2


@pytest.mark.parametrize(("step", "key"), [("1 / 0", "errors"), ("raise TransientError", "set_aside")])
def test_every_held_out_task_stays_in_the_denominator(setting, tmp_path, capsys, step, key):
    options = setting(f'action = "look"\n        if self.task == "test-1": {step}')
    lines = train(*options, "run.rounds=1", "eval.every=1", "rollout.retries=0")
    assert [(line["eval/success"], line["eval/episodes"], line[f"eval/{key}"]) for line in lines] == [(0.75, 4, 1)] * 2
    assert f"success 75.0%  eval/{key} 1" in capsys.readouterr().out
    scores = json.loads(command("eval", tmp_path / "run", "--json", f"run.dir={tmp_path}/scored"))["all"]
    assert (scores["tasks"], scores["success"]["value"], scores["faults"]) == (4, 0.75, 1)
    assert "75.0%, with 1 errors or faults" in command("compare", tmp_path / "run", f"--plot={tmp_path}/plot.svg")


def test_a_task_in_both_splits_is_neither_trained_on_nor_demonstrated(setting, tmp_path):
    both = "\n    def tasks(self, split):\n        return [*'abcd'] if split == 'train' else [*'de']\n"
    options = [*setting(more=both), "eval.every=1"]
    train(*options)
    trained = {task for file in tmp_path.glob("run/episodes/train-*") for task in read_steps(file)["task"].to_pylist()}
    assert trained == {each.task for each in lessons(small(*options, "warmstart.episodes=8"))} == {*"abc"}
    train(*options, "eval.every=0", "run.rounds=1", f"run.dir={tmp_path}/unevaluated")
    with pytest.raises(ConfigError, match="such as d, are among the run's training tasks"):
        command("eval", tmp_path / "unevaluated")
    with pytest.raises(ConfigError, match="none is left to train on"):
        train(*setting(more=both.replace("'de'", "'abcde'")), "eval.every=1", f"run.dir={tmp_path}/none")


@pytest.mark.parametrize(
    "edited", ["at_the_top.py", "rewards/inside.py", "rewards/relative.py", "read.txt", "named.txt"]
)
def test_a_resume_refuses_an_edit_to_any_file_that_the_environment_uses(setting, tmp_path, monkeypatch, edited):
    (tmp_path / "rewards").mkdir()
    for name in ("at_the_top.py", "rewards/relative.py", "read.txt", "named.txt", "unused.py"):
        (tmp_path / name).write_text("")
    (tmp_path / "rewards/inside.py").write_text("from . import relative")
    more = "\n    def __init__(self, named):\n        Path('read.txt').read_text()\n\nimport at_the_top\n"
    options = [*setting("from rewards import inside", more), "env.options.named=named.txt", "run.resume=true"]
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name in ("rewards", "rewards.inside", "rewards.relative", "at_the_top"):
        sys.modules.pop(name, None)
    with chdir(tmp_path):
        train(*options, "run.rounds=1")
        (tmp_path / "unused.py").write_text("# edited")
        train(*options, "run.rounds=2")
        (tmp_path / edited).write_text("# edited")
        with pytest.raises(ConfigError, match=f"cannot resume: {edited} has changed"):
            train(*options)
        assert len(train(*options, "run.accept_changes=[env.name]")) == 4


def test_a_resume_goes_on_passing_over_the_tasks_that_were_solved(setting, tmp_path):
    options = [*setting('action = "look" if self.task == "train-0" else "help"'), "rollout.task_choice=unsolved"]
    options += ["algorithm.name=grpo", "rollout.group_size=2", "run={rounds: 4, checkpoint_every: 2}"]
    steady = train(*options)
    sampler = RunFolder(tmp_path / "run").latest().sampler
    assert [*sampler.streaks] == ["train-0"] and sampler.skipped[""] > 0
    shutil.rmtree(tmp_path / "run/checkpoints/round-000004")
    assert results(train(*options, "run.resume=true")) == results(steady)
    assert RunFolder(tmp_path / "run").latest().sampler == sampler


def test_replies_that_are_cut_off_are_counted_and_stored(setting, tmp_path):
    options = [*setting(), "rollout.constrained=false", "rollout.temperature=1", "run.rounds=1"]
    (_, line) = train(*options, "rollout.max_reply_tokens=2")
    assert line["train/reply_cut"] == 1
    assert all(step.reply_cut for step in steps(read_episodes(tmp_path / "run/episodes/train-000001.parquet")[0]))
    assert train(*setting(), "run.rounds=1", f"run.dir={tmp_path}/whole")[1]["train/reply_cut"] == 0


def test_no_secret_in_a_file_or_an_error_reaches_the_run_folder_or_the_log(setting, tmp_path):
    step = 'if self.task == "train-0": raise ValueError(os.environ["JUDGE_API_KEY"] + URL + "\\x1b[2J")'
    step += '\n        if self.task == "train-1": raise TransientError(URL)'
    more = '\nURL = " https://me:plum-4410@host/?key=plum-5521"\nCLIENT = dict(api_key="plum-6632")\n'
    options = [*setting(step, more), "run.rounds=1", "wandb.mode=offline"]
    result = t2spo("train", *SMALL, *options, JUDGE_API_KEY="plum-7743")
    assert metrics(tmp_path / "run")[1]["train/errors"] == 4
    stored = b"".join(file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())
    errors = "".join(each.error for each in read_episodes(tmp_path / "run/episodes/train-000001.parquet")[0])
    assert "[secret]" in errors and "[secret]" in result.stderr
    assert not re.search("plum-|\x1b", errors + result.stdout + result.stderr) and b"plum-" not in stored


@pytest.mark.parametrize(
    ("step", "blocking"),
    [
        ("raise TransientError", False),
        ("raise ValueError from ConnectionResetError()", True),
        ("raise OSError(24, 'Too many open files')", False),
        ("__import__('httpx').get('http://127.0.0.1:1', trust_env=False)", True),
    ],
)
def test_a_task_that_keeps_failing_is_set_aside_and_named_with_its_line(setting, tmp_path, caplog, step, blocking):
    options = setting(f'if self.task == "train-1": {step}', blocking=blocking)
    options += ["rollout.hang_seconds=2"] * ("sleep" in step)
    (_, line) = train(*options, "run.rounds=1", "rollout.group_size=2", "rollout.retries=1")
    assert (line["train/episodes"], line["train/set_aside"]) == (6, 2)
    assert "set aside: the environment crashed 2 times on train-1" in caplog.text
    assert "moody.py, line 29" in caplog.text


@pytest.mark.parametrize("blocking", [False, True])
def test_a_step_that_always_hangs_is_a_failure(setting, blocking):
    options = setting('if self.task == "train-1": time.sleep(60)', blocking=blocking)
    (_, line) = train(*options, "run.rounds=1", "rollout.group_size=1", "rollout.retries=1", "rollout.hang_seconds=1")
    assert (line["train/episodes"], line["train/set_aside"], line["train/errors"]) == (4, 0, 1)


def test_too_many_failing_tasks_stop_the_run(setting):
    with pytest.raises(T2spoError, match=r"(?s)TransientError.*12 of 16 episodes .* rollout\.max_set_aside=0\.25"):
        train(*setting('if self.task != "train-1": raise TransientError'))


def test_a_constructor_or_close_that_raises_is_outlived(setting):
    more = """
    def __init__(self, calls=[]):
        calls.append(1)
        assert len(calls) not in (5, 6)

    def close(self):
        assert not hasattr(self, "stepped")
"""
    (_, line) = train(*setting("self.stepped = 1\n        if first(2): raise TransientError", more), "run.rounds=1")
    assert (line["train/episodes"], line["train/set_aside"]) == (16, 0)


def test_the_warm_start_retries_and_sets_aside(setting, caplog):
    shown = lessons(
        small(*setting('if first(2) or self.task == "train-1": raise TransientError'), "warmstart.episodes=4")
    )
    assert sorted(each.task for each in shown) == sorted(["train-0", "train-2", "train-3"] * 3)
    assert "set aside: the environment crashed 4 times on train-1" in caplog.text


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
    train(*setting('return Observation("", [], 1, True, False)', more), "run.rounds=1", "algorithm.feedback=success")
    said = capsys.readouterr().out
    assert ("start differently" in said, "learns from nothing else" in said) == (True, True)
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
        train(*options, "algorithm.feedback=success")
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


@pytest.mark.parametrize(("step", "is_tools"), [("time.sleep(0.1)", True), ("pass", False)])
@pytest.mark.parametrize("blocking", [False, True])
def test_what_bounds_the_speed_is_printed_once(setting, tmp_path, capsys, step, is_tools, blocking):
    step = step.replace("0.1", "2") if blocking else step
    in_round_one = f'not Path("{tmp_path}/run/episodes/train-000001.parquet").exists()'
    train(*setting(f"if {in_round_one}: {step}", blocking=blocking), "algorithm.name=grpo")
    (line,) = re.findall("speed: .*", capsys.readouterr().out)
    assert ("bound by tools" in line) == is_tools


def test_train_runs_in_a_notebooks_cell_and_leaves_its_loop_running(setting, capsys):
    async def cell():
        run = launch.train(small(*setting("pass"), "run.rounds=1", "algorithm.name=grpo"))
        await asyncio.sleep(0.01)
        return run

    assert [line["round"] for line in metrics(asyncio.run(cell()))] == [0, 1]
    assert "round 1, held-out: score" in capsys.readouterr().out
