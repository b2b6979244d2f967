import signal
import sys

import pytest
from typer.testing import CliRunner

from t2spo_ray.cli.commands import app
from t2spo_ray.runs.folder import RunFolder
from tests.commands import ROOT, environment, metrics, started, t2spo
from tests.servers import until

SMALL = [f"env.name={ROOT}/examples/hallway.py", "run.ray=false", "rollout.workers=1", "learner.threads=1"]
SMALL += [
    "warmstart={steps: 5, episodes: 10}",
    "rollout={tasks: 2, group_size: 2}",
    "wandb.mode=disabled",
    "env.max_steps=4",
]


WAITING = """
import pathlib, time
from examples import hallway

class Waiting(hallway.Hallway):
    def step(self, action):
        here = pathlib.Path(FOLDER)
        while any(here.glob("sweep/*grpo/episodes/train-000001.parquet")) and not (here / "open").exists():
            time.sleep(0.05)
        return super().step(action)
"""
"""A hallway that stops after the first run's first round, until it is opened."""


@pytest.mark.slow
def test_a_sweep_shares_its_warm_start_goes_on_after_ctrl_c_and_ends_with_the_comparison(tmp_path):
    (tmp_path / "waiting.py").write_text(WAITING.replace("FOLDER", repr(str(tmp_path))))
    small = [*SMALL, f"env.name={tmp_path}/waiting.py"]
    sweep = ["sweep", "quickstart", *small, "run.rounds=4", "eval.every=2", f"run.dir={tmp_path}/sweep", "--jobs=2"]
    first, second = (tmp_path / f"sweep/algorithm.name-{name}" for name in ("grpo", "graph"))
    command = [sys.executable, "-u", "-m", "t2spo_ray", *sweep, "algorithm.name=grpo,graph"]
    with started(command, tmp_path / "log", env=environment()) as sweeping:
        until(lambda: len(metrics(first)) > 1 or sweeping.poll() is not None)
        sweeping.send_signal(signal.SIGINT)
        assert sweeping.wait(120) == 128 + signal.SIGINT
    assert RunFolder(first).latest().round == 1
    (tmp_path / "open").touch()

    result = t2spo(*sweep, "algorithm.name=grpo,graph")
    assert result.returncode == 0, result.stderr
    assert "graph: round 2 of 4, held-out" in result.stdout and "area less grpo's" in result.stdout
    assert (tmp_path / "sweep/compare.svg").exists()
    assert [line["round"] for line in metrics(first)] == [*range(5)]
    logs = [(tmp_path / f"sweep/logs/{run.name}.log").read_text() for run in (first, second)]
    assert ["warm start 5/5" in log for log in logs] == [True, False]
    assert len({(run / "warmstart/model.safetensors").read_bytes() for run in (first, second)}) == 1

    def again(*more):
        return CliRunner().invoke(app, [*sweep, *more])

    done = again("algorithm.name=grpo,graph").output
    assert "2 are finished" in done and "started" not in done
    assert "another learner.lr" in str(again("algorithm.name=grpo", "learner.lr=0.1").exception)
    assert "absent.py" in str(again("algorithm.name=grpo,absent.py:Rule").exception)
    (tmp_path / "broken.py").write_text("def rule(episodes, credit, config): return [0]")
    failing = again(f"algorithm.name=grpo,{tmp_path}/broken.py:rule")
    assert "broken.py" in failing.output and "these runs failed" in str(failing.exception)
    copying = ["train", "quickstart", *small, f"run.warmstart_from={first}", "run.seed=1", f"run.dir={tmp_path}/other"]
    assert "differs from this run in run.seed" in str(CliRunner().invoke(app, copying).exception)
