"""A discount that stands for the risk of running out of steps, and for nothing else."""

from dataclasses import dataclass

import numpy as np

from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.method.outcome import step_rewards
from t2spo_ray.method.transitions import Numbers, numbered
from t2spo_ray.types import Episode, Flags, Floats, by_episode, last_steps

MAX_DISCOUNT_PER_STEP = 0.1
"""What the discount takes from each step while all episodes run out of steps."""


@dataclass(frozen=True)
class Discounted:
    """A batch's rewards, and their discount. Nothing follows an episode's last step, so the value there is 0."""

    rewards: Floats
    gamma: Floats
    """By step."""
    goes_on: Flags
    """For each step, whether its episode has another."""
    group: Numbers
    """For each step, the number of its group, from 0."""
    returns: Floats
    """The plain sum of each episode's rewards."""

    @property
    def are_graded(self) -> bool:
        """Whether the episodes have scores, and do not only win or lose."""
        return len(np.unique(self.returns)) > 2

    @classmethod
    def of(cls, episodes: list[Episode], config: AlgorithmConfig, gamma: float | None = None) -> "Discounted":
        """The rewards under a fixed `gamma`, or by default under one that fades as fewer episodes are cut off.

        A fixed discount prefers a quick gamble to a slow certainty. The default reads `1 - gamma` as the chance that a
        step ends its episode, and pays for that with the return that a cut-off has on average. So haste is worth
        nothing where a cut-off is no loss, or in a group that had none, whatever happened on other tasks.
        """
        rewards = step_rewards(episodes, config)
        earned = np.concatenate([each.cumsum() for each in by_episode(rewards, episodes)])
        last = last_steps(episodes)
        returns = earned[last]
        goes_on = np.ones(len(rewards), bool)
        goes_on[last] = False
        group = numbered(episode.assignment.group for episode in episodes for _ in episode.steps)
        if gamma is not None:
            return cls(rewards, np.full(len(rewards), gamma), goes_on, group, returns)
        cut_off = np.array([episode.ending == "truncated" for episode in episodes])
        risk = MAX_DISCOUNT_PER_STEP * cut_off.mean() * np.isin(group, group[last[cut_off]])
        if cut_off.any():
            rewards = rewards + goes_on * risk * (returns[cut_off].mean() - earned)
        return cls(rewards, 1 - risk, goes_on, group, returns)
