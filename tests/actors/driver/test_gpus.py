"""Whole runs on GPUs, one for each way in which weights reach an engine. `scripts/test-gpu` runs these."""

import pytest

from t2spo_ray.runs.episode_file import read_episodes
from tests.commands import metrics, t2spo
from tests.helpers import SMALL, Learner, gap, small

VLLM = ["rollout.engine=vllm", "rollout.vllm.gpu_memory_utilization=0.3"]
SHARED = ["run.shared_gpu=true", "rollout.gpus=0.4", "learner.gpus=0.4", "estimator.gpus=0.2"]
LAYOUTS = {
    "transformers": (1, "objects", SHARED),
    "shared": (1, "ipc", [*VLLM, *SHARED]),
    "shared, object store": (1, "objects", [*VLLM, *SHARED, "rollout.transfer=objects"]),
    "two shared": (2, "ipc", [*VLLM, *SHARED, "rollout.workers=2", "learner.ranks=2"]),
    "separate": (2, "nccl", [*VLLM, "rollout.gpus=1", "learner.gpus=1"]),
    "two workers, LoRA": (3, "nccl", [*VLLM, "rollout={gpus: 1, workers: 2}", "learner={gpus: 1, lora: {rank: 4}}"]),
    "tensor parallel": (3, "nccl", [*VLLM, "rollout.gpus=2", "learner.gpus=1"]),
    "two ranks": (3, "nccl", [*VLLM, "rollout.gpus=1", "learner={gpus: 1, ranks: 2}"]),
}
DYING = """
import os
from pathlib import Path
from actors.rollout.engines.vllm_engine import VllmEngine
from envs.alfworld import AlfWorld

async def transfer(engine, method, arguments, whole=VllmEngine.transfer):
    if method == "update_weights" and not Path({mark!r}).exists():
        Path({mark!r}).touch()
        os._exit(1)
    await whole(engine, method, arguments)

class Dying:
    def __init__(self):
        VllmEngine.transfer = transfer
        self.games = AlfWorld("generated")

    def tasks(self, split):
        return self.games.tasks(split)

    def reset(self, task):
        return self.games.reset(task)

    def step(self, action):
        return self.games.step(action)
"""


@pytest.mark.parametrize(
    ("transfer", "options"),
    [pytest.param(*rest, id=name, marks=pytest.mark.gpus(gpus)) for name, (gpus, *rest) in LAYOUTS.items()],
)
def test_the_engines_follow_the_learner(policy, tmp_path, transfer, options):
    start = [f"model.name={policy}", "warmstart.steps=0", "run.rounds=3", "learner.lr=2e-3", "eval.every=0"]
    result = t2spo("train", *SMALL, *start, *options, f"run.dir={tmp_path}")
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"sending weights by {transfer}" in result.stdout
    assert max(line["policy/sampler_gap_max"] for line in metrics(tmp_path)[1:]) < 0.02
    assert gap(Learner(policy, small()), read_episodes(tmp_path / "episodes/train-000003.parquet")[0]) > 0.05


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_is_a_valid_config(name):
    _, transfer, options = LAYOUTS[name]
    assert small(*options).transfer == transfer


def test_engines_that_share_a_gpu_split_its_memory_and_get_weights_without_nccl():
    config = small("rollout={engine: vllm, gpus: 0.5, workers: 2}", "learner.gpus=1")
    assert (config.rollout.gpu_memory_share, config.transfer) == (0.45, "objects")
    assert small("rollout={engine: vllm, gpus: 0.5}", "learner.gpus=1").transfer == "nccl"


@pytest.mark.gpus(2)
def test_a_worker_that_dies_while_nccl_sends_it_weights_costs_no_round(policy, tmp_path):
    start = [f"model.name={policy}", "warmstart.steps=0", "run.rounds=3", "eval.every=0", f"run.dir={tmp_path}/run"]
    (file := tmp_path / "dying.py").write_text(DYING.format(mark=str(tmp_path / "died")))
    result = t2spo("train", *SMALL, *start, *LAYOUTS["separate"][2], f"env.name={file}")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "was part of a broken weight transfer" in result.stdout and "Going back" not in result.stdout
