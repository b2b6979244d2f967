"""However a run is told to end, it keeps its last whole round, says so, and exits."""

import signal
import sys
from contextlib import suppress

import psutil
import pytest

from actors.backends.stopping import SIGNALS
from t2spo_ray.runs.folder import RunFolder
from tests.commands import environment, metrics, started
from tests.own_code import BRIEF, game, train
from tests.servers import until


@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
def test_a_signal_saves_the_last_round_and_not_the_one_that_it_spoiled(policy, tmp_path, number):
    step = f"""
    import os, signal
    if os.path.exists("{tmp_path}/run/episodes/train-000001.parquet") and not hasattr(Game, "told"):
        Game.told = signal.raise_signal({number})
    return Observation("", done=True)
    """
    before = signal.signal(number, signal.SIG_DFL)  # the tests may run under nohup
    try:
        output = train(policy, tmp_path, *game(tmp_path, step), "run.rounds=9")
    finally:
        signal.signal(number, before)
    assert "stopped after round 1" in output and RunFolder(tmp_path / "run").checkpoints() == [1]


def test_a_signal_in_the_warm_start_ends_the_run_at_once(policy, tmp_path):
    expert = "def expert(self): __import__('signal').raise_signal(15)"
    output = train(policy, tmp_path, *game(tmp_path, "pass", expert), "warmstart.steps=1")
    assert "stopped before any round" in output and not (tmp_path / "run/metrics.jsonl").exists()


def test_under_ray_sigterm_to_every_process_saves_a_round(policy, tmp_path):
    """A worker plays on a thread of Ray's. The step shows that it can still set an alarm, and end a program."""
    step = """
    import signal, subprocess
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    (program := subprocess.Popen(["sleep", "600"])).terminate()
    return Observation("", reward=program.wait(), done=True)
    """
    run = tmp_path / "run"
    settings = [*game(tmp_path, step), "run.ray=true", "run.rounds=9999", "run.checkpoint_every=9999"]
    command = [sys.executable, "-m", "t2spo_ray", "train", "agent", *BRIEF, f"model.name={policy}", f"run.dir={run}"]
    with started([*command, *settings], tmp_path / "log", env=environment()) as job:
        until(lambda: len(metrics(run)) > 2 or job.poll() is not None)
        family = job.children(recursive=True)
        for each in [job, *family]:
            with suppress(psutil.NoSuchProcess):
                each.terminate()
        assert job.wait() == 128 + signal.SIGTERM
    (saved,) = RunFolder(run).checkpoints()
    assert saved >= 2 and f"stopped after round {saved}" in (tmp_path / "log").read_text()
    assert metrics(run)[1]["train/score"] == -signal.SIGTERM
    until(lambda: not any(map(is_alive, family)))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
