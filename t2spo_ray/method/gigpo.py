"""GiGPO (arXiv 2505.10978)."""

from collections import defaultdict

import numpy as np

from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.method.algorithm import Algorithm
from t2spo_ray.method.outcome import (
    discounted_sums,
    outcome_advantage,
    penalties,
    small_unit,
    standardized,
    step_rewards,
)
from t2spo_ray.types import Advantages, Batch, Episode, Floats


class GiGPO(Algorithm):
    """GRPO's advantage, plus a comparison among the group's steps that had the same observation."""

    def advantages(self, batch: Batch) -> Advantages:
        step_advantage = self.config.gigpo.weight * anchor_advantage(batch.episodes, self.config)
        outcome = outcome_advantage(batch.episodes, self.config)
        terms = {"the outcome": outcome, "its return among steps with this observation": step_advantage}
        return Advantages(outcome + step_advantage, terms=terms)


def anchor_advantage(episodes: list[Episode], config: AlgorithmConfig) -> Floats:
    """GiGPO's step advantage: a step's return beside those of its group's steps that had the same observation."""
    reward = config.success_reward * step_rewards(episodes, config)
    returns = discounted_sums(reward / small_unit(reward), episodes, config.gigpo.gamma) - penalties(episodes, config)
    keys = [(episode.assignment.group, seen) for episode in episodes for seen in episode.observations[:-1]]
    anchors = defaultdict(list)
    for index, key in enumerate(keys):
        anchors[key].append(index)
    advantage = np.zeros(len(returns))
    for steps in anchors.values():
        alike = returns[steps]
        advantage[steps] = standardized(alike, alike) if config.gigpo.normalize else alike - alike.mean()
    return advantage
