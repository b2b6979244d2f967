"""REINFORCE with a leave-one-out baseline."""

import numpy as np

from t2spo_ray.method.algorithm import Algorithm
from t2spo_ray.method.outcome import groups, outcomes, penalties
from t2spo_ray.types import Advantages, Batch, episode_lengths


class RLOO(Algorithm):
    """Every step gets `outcome - mean(outcomes of the group's other episodes)`."""

    ignores = ("algorithm.normalize_over",)

    def advantages(self, batch: Batch) -> Advantages:
        outcome = outcomes(batch.episodes, self.config)
        group = np.unique(groups(batch.episodes), return_inverse=True)[1]
        others = np.bincount(group)[group] - 1
        total = np.bincount(group, outcome)[group]
        baseline = np.where(others > 0, (total - outcome) / others.clip(1), outcome)
        advantage = np.repeat(outcome - baseline, episode_lengths(batch.episodes))
        return Advantages(advantage - penalties(batch.episodes, self.config))
