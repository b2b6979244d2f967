"""An algorithm with state, like SPO: `t2spo train algorithm.name=examples/running_baseline.py:RunningBaseline`."""

import json
from pathlib import Path

import numpy as np
from pydantic import Field

from t2spo_ray import Advantages, Algorithm, Batch
from t2spo_ray.config import AlgorithmConfig


class RunningBaseline(Algorithm):
    """An episode's score, less the running mean of its task's earlier scores. It needs no groups."""

    class Options(Algorithm.Options):
        rate: float = Field(0.3, gt=0, le=1)

    options: Options

    def __init__(self, config: AlgorithmConfig) -> None:
        super().__init__(config)
        self.baselines: dict[str, float] = {}

    def advantages(self, batch: Batch) -> Advantages:
        for_new_tasks = float(np.mean([episode.score for episode in batch.episodes]))
        gains = [each.score - self.baselines.get(each.assignment.task, for_new_tasks) for each in batch.episodes]
        for episode in batch.episodes:
            baseline = self.baselines.get(episode.assignment.task, for_new_tasks)
            self.baselines[episode.assignment.task] = baseline + self.options.rate * (episode.score - baseline)
        per_step = np.repeat(gains, [len(episode.steps) for episode in batch.episodes])
        return Advantages(per_step, metrics={"tasks": len(self.baselines)})

    def save(self, folder: Path) -> None:
        (folder / "baselines.json").write_text(json.dumps(self.baselines))

    def restore(self, folder: Path) -> None:
        self.baselines = json.loads((folder / "baselines.json").read_text())
