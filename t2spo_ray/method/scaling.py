"""Rewards on one scale for all tasks, on which a bad failure is 0 and a success is 1.

One estimator can then learn from tasks that pay very differently, and an outlier disturbs only its own group.
"""

import numpy as np

from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.method.algorithm import Algorithm
from t2spo_ray.method.discounting import Discounted
from t2spo_ray.method.outcome import (
    MIN_DEVIATION,
    MIN_RELATIVE_DEVIATION,
    episode_returns,
    groups,
    running_sums,
    small_unit,
    step_rewards,
)
from t2spo_ray.method.transitions import mean_among, numbered
from t2spo_ray.types import Episode, Floats, Needs, episode_lengths, last_steps

RECENT = 256
"""How many of the latest failures' returns are kept, and as many of the successes'."""
LOW_QUANTILE = 0.1


class OnScaledRewards(Algorithm):
    """An algorithm whose estimator predicts the values of states, under scaled rewards."""

    needs = Needs(estimator=True, prior=True)

    def __init__(self, config: AlgorithmConfig) -> None:
        super().__init__(config)
        self.failures = np.empty(0)
        self.successes = np.empty(0)

    def scaled(self, episodes: list[Episode], gamma: float | None) -> Discounted:
        """The batch's scaled rewards, with their discount."""
        return Discounted.of(episodes, scaled_rewards(episodes, self.config, *self._returns(episodes)), gamma)

    def remember(self, episodes: list[Episode]) -> None:
        """Add a batch's returns to those that set the scale."""
        self.failures, self.successes = (each[-RECENT:] for each in self._returns(episodes))

    def _returns(self, episodes: list[Episode]) -> tuple[Floats, Floats]:
        returns = episode_returns(episodes, self.config)
        won = np.array([episode.success for episode in episodes])
        return np.append(self.failures, returns[~won]), np.append(self.successes, returns[won])


def scaled_rewards(episodes: list[Episode], config: AlgorithmConfig, failures: Floats, successes: Floats) -> Floats:
    """Each step's reward, such that an episode's add up to `(return - low) / unit`.

    `low` is a low quantile of the failures' returns. A group's `unit` is its furthest distance from that. Without a
    success it is at least the usual success's, or small costs would count in full where everything failed.
    """
    returns = episode_returns(episodes, config)
    low = np.quantile(failures, LOW_QUANTILE) if len(failures) else returns.min()
    group = numbered(groups(episodes))
    of_step = np.repeat(group, episode_lengths(episodes))
    last = last_steps(episodes)

    # What every step earns, such as a cost, moves to the end. Else values would mostly count the steps that are left.
    rewards = step_rewards(episodes, config)
    early = np.delete(np.arange(len(rewards)), last)
    rewards[early] -= mean_among(rewards[early], of_step[early])
    rewards[last] = 0
    rewards[last] = returns - low - running_sums(rewards, episodes)[last]

    unit = np.full(group.max() + 1, max(MIN_DEVIATION * small_unit(returns), MIN_RELATIVE_DEVIATION * abs(low)))
    np.maximum.at(unit, of_step, np.abs(running_sums(rewards, episodes)))
    if len(successes):
        all_failed = np.bincount(group, [episode.success for episode in episodes]) == 0
        unit = np.maximum(unit, all_failed * abs(np.median(successes) - low))
    return rewards / unit[of_step]
