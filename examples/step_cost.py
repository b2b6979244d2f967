"""An algorithm as a class: `t2spo train algorithm.name=examples/step_cost.py:StepCost algorithm.options.cost=0.2`."""

from itertools import pairwise

import numpy as np
from pydantic import Field

from t2spo_ray import Advantages, Algorithm, Batch
from t2spo_ray.method.outcome import outcome_advantage


class StepCost(Algorithm):
    """GRPO, less a cost for each step that leaves the observation as it was."""

    class Options(Algorithm.Options):
        cost: float = Field(0.1, ge=0)

    options: Options

    def advantages(self, batch: Batch) -> Advantages:
        seen = ([step.observation for step in each.steps] + [each.final_observation] for each in batch.episodes)
        idle = np.array([before == after for texts in seen for before, after in pairwise(texts)])
        advantage = outcome_advantage(batch.episodes, self.config) - self.options.cost * idle
        return Advantages(advantage, metrics={"idle_share": idle.mean()})
