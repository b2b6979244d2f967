"""A discount that stands for the risk of running out of steps, and for nothing else."""

from dataclasses import dataclass

import numpy as np

from t2spo_ray.method.outcome import groups, running_sums
from t2spo_ray.method.transitions import Numbers, mean_among, numbered
from t2spo_ray.types import Episode, Flags, Floats, episode_lengths, last_steps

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
    earned: Floats
    """For each step, the plain sum of the rewards before it."""
    returns: Floats
    """The plain sum of each episode's rewards."""

    @classmethod
    def of(cls, episodes: list[Episode], rewards: Floats, gamma: float | None = None) -> "Discounted":
        """The rewards under a fixed `gamma`, or by default under one that fades as fewer episodes are cut off.

        A fixed discount prefers a quick gamble to a slow certainty. The default reads `1 - gamma` as the chance that a
        step ends its episode, and pays for that with the return that a cut-off has on average. So haste is worth
        nothing where a cut-off is no loss, or in a group that had none, whatever happened on other tasks.
        """
        sums = running_sums(rewards, episodes)
        last = last_steps(episodes)
        returns = sums[last]
        goes_on = np.ones(len(rewards), bool)
        goes_on[last] = False
        group = numbered(groups(episodes))
        of_step = np.repeat(group, episode_lengths(episodes))
        if gamma is not None:
            return cls(rewards, np.full(len(rewards), gamma), goes_on, of_step, sums - rewards, returns)
        cut_off = np.array([episode.ending == "truncated" for episode in episodes])
        # One cut-off in a small group overstates a rare risk, so the batch's share is the limit.
        share = np.minimum(mean_among(cut_off.astype(float), group), cut_off.mean())
        risk = MAX_DISCOUNT_PER_STEP * np.repeat(share, episode_lengths(episodes))
        paid_back = goes_on * risk * (returns[cut_off].mean() - sums) if cut_off.any() else 0
        return cls(rewards + paid_back, 1 - risk, goes_on, of_step, sums - rewards, returns)
