"""Whole runs, through the command line and a real Ray."""

import json
import os
import re
import shlex
import shutil
import signal
import sys
from contextlib import suppress
from importlib.util import find_spec

import psutil
import pytest

from actors.driver import launch
from actors.rollout.engines.prefix_cache import MIN_PREFIX
from t2spo_ray.config.loading import load_config
from t2spo_ray.method.estimator.checkpoint import NAMED
from t2spo_ray.method.outcome import outcome_advantage
from t2spo_ray.monitoring.dashboard import LAYOUT
from t2spo_ray.runs.episode_file import read_episodes, read_steps
from t2spo_ray.runs.folder import RunFolder
from tests.commands import (
    EAGER,
    ONE_THREAD,
    ROOT,
    environment,
    metrics,
    refusal,
    results,
    started,
    t2spo,
    wandb_history,
)
from tests.helpers import PAPER, SMALL, Learner, assignments, gap, small, steps, story
from tests.servers import until

DEFAULT = [*SMALL, "run.rounds=4", "run.checkpoint_every=2", "eval.every=3", "rollout.tasks=5"]
DEFAULT += ["estimator.min_support=8", *ONE_THREAD]
HELD = f"algorithm.name={ROOT}/tests/actors/driver/held.py"
ROUNDS = [*DEFAULT, *PAPER]


def traced(log):
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    return ["strace", "-f", "--seccomp-bpf", "-qq", "-s0", "-e", calls, "-o", log] if shutil.which("strace") else []


def assert_loopback_only(log):
    if not log.exists():
        pytest.skip("strace is not installed")
    found = re.findall(r'(\w+)\(\d+, .*?sin6?_port=htons\((\d+)\).*?"([0-9a-f.:]+)"', log.read_text())
    assert {"bind", "connect"} <= {call for call, _, _ in found}
    outside = {item for item in found if item[2].removeprefix("::ffff:") not in ("127.0.0.1", "::1")}
    assert not outside


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("train") / "my [red]run"
    result = t2spo("train", *ROUNDS, f"run.dir={folder}", under=traced(folder.parent / "calls"))
    assert result.returncode == 0, result.stderr
    assert str(folder) in result.stdout
    assert "\n      4  " in result.stdout
    return folder


@pytest.fixture(scope="module")
def default_run(run, tmp_path_factory):
    """Like `run`, with the quickstart's own algorithm."""
    folder = tmp_path_factory.mktemp("default") / "run"
    result = t2spo("train", *DEFAULT, f"run.dir={folder}", f"run.warmstart_from={run}")
    assert result.returncode == 0, result.stderr
    assert metrics(folder)[3]["credit/mean_abs"] > 0
    return folder


def test_metrics_have_a_line_for_each_round(run):
    lines = metrics(run)
    assert [line["round"] for line in lines] == [0, 1, 2, 3, 4]
    assert [line["round"] for line in lines if "eval/success" in line] == [0, 3, 4]
    assert lines[1]["credit/mean_abs"] == 0 < lines[3]["credit/mean_abs"]
    assert max(line["policy/sampler_gap_max"] for line in lines[1:]) < 2e-4


def test_stored_episodes_agree_with_the_metrics_and_only_training_ones_are_remembered(run):
    remembered = 0
    for line in metrics(run)[1:]:
        episodes, scores = read_episodes(run / f"episodes/train-{line['round']:06d}.parquet")
        remembered += len(steps([episode for episode in episodes if episode.success]))
        assert line["train/success"] == sum(episode.success for episode in episodes) / 20
        assert line["credit/mean_abs"] == pytest.approx(abs(scores.credit).mean())
        assert line["estimator/history_rows"] == remembered
        assert {step.version for step in steps(episodes)} == {line["round"] - 1}
        stored = read_steps(run / f"episodes/train-{line['round']:06d}.parquet")["advantage"].to_numpy()
        assert stored == pytest.approx(outcome_advantage(episodes, small().algorithm) + scores.credit)
    assert metrics(run)[0]["eval/success"] > 0


def test_a_checkpoint_holds_the_weights_that_played_the_next_round(run):
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["round-000002", "round-000004"]
    episodes, _ = read_episodes(run / "episodes/train-000003.parquet")
    assert gap(Learner(run / "checkpoints/round-000002", small()), episodes) < 2e-4
    assert gap(Learner(run / "warmstart", small()), episodes) > 1e-2


def test_the_manifest_and_config_say_what_ran(run):
    manifest, config = json.loads((run / "manifest.json").read_text()), load_config(run / "config.yaml")
    assert (manifest["format"], manifest["engine"]) == (1, "transformers")
    assert manifest["estimator"]["sha256"] == NAMED["mini-pfn"][1]
    assert re.fullmatch("[0-9a-f]{40}", manifest["encoder"]["revision"])
    assert {"ray", "torch", "tabpfn"} <= manifest["versions"].keys()
    assert config == small(*ROUNDS, f"run.dir={run}", f"estimator.encoder_revision={manifest['encoder']['revision']}")


def test_without_a_key_wandb_logs_offline(run):
    for logged, line in zip(wandb_history(run), metrics(run), strict=True):
        assert logged.items() >= (line | {"_step": line["round"]}).items()


def test_wandb_has_whole_episodes_with_their_credit(run):
    table = json.loads(next(run.glob(f"wandb/offline-*/files/{wandb_history(run)[3]['episodes/path']}")).read_text())
    shown = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    episodes, scores = read_episodes(run / "episodes/train-000003.parquet")
    stored = [(each.assignment.task, each.assignment.member, at) for each in episodes for at in range(len(each.steps))]
    assert [row["ending"] == "success" for row in shown if row["step"] == 0] == [True, False, True, False]
    for row in shown:
        at = stored.index((row["task"], row["member"], row["step"]))
        assert (row["credit"], row["distance"]) == pytest.approx((scores.credit[at], scores.distance[at]), rel=1e-5)
        assert row["reply"] == steps(episodes)[at].text


def test_the_dashboard_plots_only_what_a_run_logs(run):
    logged = {key for line in wandb_history(run) for key in line}
    logged |= {"policy/kl", "estimator/correlation", "estimator/trust"}  # this run has no reference and no prior
    logged |= {f"teacher/{name}" for name in ("kl", "kl_first_step", "kl_later_steps", "weight")}  # and no teacher
    for keys in (keys for plots in LAYOUT.values() for keys in plots.values()):
        assert any(re.match(keys, key) for key in logged) if isinstance(keys, str) else {*keys} <= logged


def test_one_process_gives_the_run_that_ray_does(run, tmp_path):
    launch.train(small(*ROUNDS, f"run.dir={tmp_path}", "run.ray=false", "wandb.mode=disabled"))
    for ours, theirs in zip(results(metrics(tmp_path)), results(metrics(run)), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)


def test_a_rollout_that_runs_ahead_stays_within_its_bound_and_a_resume_plays_each_task_once(policy, tmp_path):
    options = [*ROUNDS, "rollout.staleness=2", "warmstart.steps=0", f"model.name={policy}", "estimator.features=words"]
    options += ["estimator.name=knn"]
    options += ["run.rounds=6", "run.checkpoint_every=3", "eval.every=2", f"run.dir={tmp_path}", "run.resume=true"]
    for _ in range(2):
        shutil.rmtree(tmp_path / "checkpoints/round-000006", ignore_errors=True)  # as if killed with rounds in flight
        result = t2spo("train", *options)
        assert result.returncode == 0, result.stderr
    assert "resuming after round 3" in result.stdout
    remembered = 0
    for line in metrics(tmp_path)[1:]:
        episodes, _ = read_episodes(tmp_path / f"episodes/train-{line['round']:06d}.parquet")
        remembered += len(steps([episode for episode in episodes if episode.success]))
        ages = {line["round"] - 1 - step.version for step in steps(episodes)}
        assert 0 <= min(ages) <= max(ages) == line["system/staleness"] <= 2
        assert [episode.assignment for episode in episodes] == assignments(small(*options), line["round"])
        assert line["estimator/history_rows"] == remembered
    assert max(line["system/staleness"] for line in metrics(tmp_path)[1:]) > 0
    assert {step.version for step in steps(read_episodes(tmp_path / "episodes/eval-000002.parquet")[0])} == {2}


def test_a_local_run_keeps_to_loopback(run):
    assert_loopback_only(run.parent / "calls")


def test_a_run_folder_is_never_overwritten(run):
    before = (run / "metrics.jsonl").read_bytes()
    assert "already exists" in refusal("train", f"run.dir={run}")
    assert (run / "metrics.jsonl").read_bytes() == before


def assert_same_files(folder, run, pattern):
    files = sorted(path.relative_to(run) for path in run.glob(pattern))
    assert files
    assert sorted(path.relative_to(folder) for path in folder.glob(pattern)) == files
    for file in files:
        assert (folder / file).read_bytes() == (run / file).read_bytes(), file


def test_an_evaluation_changes_no_bit_of_the_next_round(policy, tmp_path):
    """Or a resume, which does not evaluate again, would differ. Only long prompts enter the engine's prefix cache."""
    options = [*SMALL, f"model.name={policy}", "warmstart.steps=0", "run.ray=false", "run.rounds=1", "env.prompt=full"]
    found = []
    for every in (0, 1):
        folder = tmp_path / str(every)
        launch.train(load_config("quickstart", [*options, f"eval.every={every}", f"run.dir={folder}"]))
        episodes, _ = read_episodes((folder / "episodes/train-000001.parquet").read_bytes())
        found.append([step.reply.logprobs.tolist() for step in steps(episodes)])
    assert max(len(step.prompt) for step in steps(episodes)) > MIN_PREFIX
    assert found[0] == found[1]


def test_four_rounds_equal_two_a_kill_a_resume_and_two(default_run, tmp_path):
    """verl#7401, trl#5863. It also starts from `t2spo warmstart`, which must equal the warm start of `train`."""
    warmed = t2spo("warmstart", *DEFAULT, f"run.dir={tmp_path / 'warm start'}")
    assert warmed.returncode == 0, warmed.stderr
    folder, start = tmp_path / "run", shlex.split(warmed.stdout.partition("Train from it with:")[2])
    arguments = ["train", *DEFAULT, *start, f"{HELD}:Default", f"run.dir={folder}", "run.resume=true"]
    (gate := tmp_path / "round-3").touch()
    env = environment(HOLD=str(tmp_path))
    with started([sys.executable, "-m", "t2spo_ray", *arguments], tmp_path / "log", env=env) as first:
        until(lambda: (tmp_path / "held").exists() or first.poll() is not None)
        others = first.children(recursive=True)
        team = [each for each in others if re.match(r"ray::\w+Actor", "".join(each.cmdline()))]
        (learner,) = [each for each in team if "LearnerActor" in "".join(each.cmdline())]
        learner.suspend()  # so round 3 is stored, and never trained on
        gate.unlink()
        until((folder / "episodes/train-000003.parquet").exists)
        until(lambda: RunFolder(folder).store.read("wandb/last-round") == b"2")
        first.kill()
        with suppress(psutil.NoSuchProcess):
            learner.resume()
        assert len(team) == 3
        assert not psutil.wait_procs(team, timeout=60)[1]
        for left in psutil.wait_procs(others, timeout=0)[1]:  # Ray's own agents, which outlive a kill -9
            left.kill()
    assert RunFolder(folder).latest().round == 2

    second = t2spo(*arguments)
    assert (second.returncode, "resuming after round 2" in second.stdout) == (0, True), second.stderr
    assert results(metrics(folder)) == results(metrics(default_run))
    assert_same_files(folder, default_run, "episodes/*")
    assert_same_files(folder, default_run, "checkpoints/round-000004/**/*.safetensors")
    assert len({path.name for path in folder.glob("wandb/offline-run-*/*.wandb")}) == 1
    assert [line["_step"] for line in wandb_history(folder)] == [3, 4]


def test_other_ranks_and_workers_go_on_through_a_killed_rank_and_ctrl_c(default_run, tmp_path):
    """verl#3126 and SEED#5: the episodes do not depend on the number of workers."""
    folder = shutil.copytree(default_run, tmp_path / "run", ignore=shutil.ignore_patterns("round-000004", "wandb"))
    changes = ["learner.ranks=2", "rollout.workers=2", "run.rounds=999", "run.checkpoint_every=999"]
    command = [sys.executable, "-m", "t2spo_ray", "train", *DEFAULT, *changes, f"run.dir={folder}", "run.resume=true"]
    with started(command, log := tmp_path / "log", env=environment()) as job:
        until(lambda: "\n      3  " in log.read_text() or job.poll() is not None)
        next(child for child in job.children(True) if "ray::LearnerActor" in "".join(child.cmdline())).kill()
        until(lambda: "\n      4  " in log.read_text().partition("Going back to round 2")[2] or job.poll() is not None)
        others = job.children(recursive=True)
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait(120) == 130
        assert not psutil.wait_procs(others, timeout=30)[1]
    assert f"stopped after round {RunFolder(folder).latest().round}" in log.read_text()
    assert RunFolder(folder).latest().round >= 4
    for ours, theirs in zip(results(metrics(folder)), results(metrics(default_run)), strict=False):
        if ours["round"] == 4:  # the last round of the first run, which was evaluated for that reason alone
            theirs = {key: value for key, value in theirs.items() if not key.startswith("eval/")}
        assert ours == pytest.approx(theirs, abs=1e-4)
    assert len(metrics(folder)) >= len(metrics(default_run))
    third = "episodes/train-000003.parquet"
    assert story(read_episodes(folder / third)[0]) == story(read_episodes(default_run / third)[0])


def test_a_resume_with_another_encoder_is_refused_and_changes_nothing(run):
    before = (run / "config.yaml").read_bytes()
    said = refusal("train", *ROUNDS, f"run.dir={run}", "run.resume=true", "estimator.encoder=other/encoder")
    assert "cannot resume: estimator.encoder was" in said
    assert (run / "config.yaml").read_bytes() == before


@pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")
def test_training_through_vllm_in_a_ray_actor_outlives_the_engines_death(policy, tmp_path):
    options = ["rollout.engine=vllm", "learner.lora.rank=4", "learner.lr=2e-3", "eval.every=0", "warmstart.steps=0"]
    options += [f"{HELD}:Paper", "estimator={name: knn, features: words}", f"model.name={policy}"]
    folder, log = tmp_path / "run", tmp_path / "log"
    command = [*traced(tmp_path / "calls"), sys.executable, "-m", "t2spo_ray", "train", *ROUNDS, *options]
    (gate := tmp_path / "round-2").touch()
    with started([*command, f"run.dir={folder}"], log, env=environment(HOLD=str(tmp_path), **EAGER)) as job:
        until(lambda: (tmp_path / "held").exists() or job.poll() is not None)
        next(child for child in job.children(True) if "EngineCor" in child.name()).kill()
        gate.unlink()
        assert job.wait(600) == 0
    assert "a rollout worker died: EngineDeadError" in log.read_text()
    assert max(line["policy/sampler_gap_max"] for line in metrics(folder)[1:]) < 2e-4
    assert metrics(folder)[-1]["credit/mean_abs"] > 0
    assert gap(Learner(policy, small()), read_episodes(folder / "episodes/train-000003.parquet")[0]) > 0.05
    assert_loopback_only(tmp_path / "calls")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["rollout.gpus=1", "rollout.workers=999"], r"needs 999 GPUs \(999 x rollout.gpus=1\).*at most \d+\. Lower"),
        (
            ["model.name=nobody/nothing", "run.ray=false"],
            r"model.name: cannot download nobody/nothing.*\n.*set model.name to its path",
        ),
        (["wandb.mode=online"], "no key. Set WANDB_API_KEY"),
    ],
)
def test_a_run_that_cannot_start_says_why_and_leaves_nothing(tmp_path, options, message):
    result = t2spo("train", *SMALL, *options, cwd=tmp_path)
    assert result.returncode == 1
    assert re.search(f"error: .*{message}", result.stderr), result.stderr
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("option", "message"), [("env.data=nowhere", "nowhere"), ("eval.split=valid", "valid_seen")])
def test_a_run_that_lacks_its_tasks_says_so_and_leaves_nothing(tmp_path, monkeypatch, option, message):
    monkeypatch.chdir(tmp_path)
    assert message in refusal("train", *SMALL, option)
    assert not list(tmp_path.iterdir())


def test_a_config_error_comes_before_any_heavy_import():
    result = t2spo("train", "rollout.worker=2", python=["-X", "importtime"])
    assert result.stderr.splitlines()[-1] == "error: unknown key rollout.worker. Did you mean rollout.workers?"
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"ray", "torch", "wandb", "transformers"}


def test_a_prompt_over_the_limit_stops_the_run_with_a_message(policy, tmp_path):
    options = [f"model.name={policy}", "warmstart.steps=0", "algorithm.name=grpo", "eval.every=0"]
    result = t2spo("train", *SMALL, *options, "rollout.max_prompt_tokens=20", cwd=tmp_path)
    assert result.returncode == 1
    assert re.search(r"error: a prompt for train/.* over rollout\.max_prompt_tokens=20\. Raise", result.stderr)
    assert "Traceback" not in result.stdout + result.stderr
