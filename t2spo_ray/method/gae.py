"""`t2spo-gae`: the estimator in the place of PPO's critic, with nothing to train.

    V(s)    = predicted(s) + half of the group's mean error
    delta_t = r_t + gamma * V(s_{t+1}) - V(s_t)
    gae_t   = delta_t / (deviation(s_t) * spread) + gamma * lam * gae_{t+1}
    A_t     = A_outcome + weight * contrast * gae_t / rms

A frozen snapshot predicts. Only after the batch is scored do its lambda-returns enter the history.
"""

import numpy as np
from pydantic import Field

from t2spo_ray.method.algorithm import Algorithm
from t2spo_ray.method.discounting import Discounted
from t2spo_ray.method.outcome import discounted_sums, next_values, outcome_advantage
from t2spo_ray.method.scaling import OnScaledRewards
from t2spo_ray.method.transitions import mean_among
from t2spo_ray.types import Advantages, Batch, Episode, Floats

BOUND = 5.0
"""Clip loosely: a tight clip favours the most frequent outcome over the best expected one."""
MIN_RMS = 0.01
MIN_VARIANCE = 0.01
"""So a step counts at most five times as much as another."""
HALF_CONTRAST = 0.05
"""The deviation of a batch's scaled returns at which credit has half its size."""
NEAR_TIE = 0.02
"""The deviation of a group's scaled returns below which it counts more as a tie than as a close contest."""
GROUP_CORRECTION = 0.5
"""The share of a group's mean error that is taken for the estimator's. The rest is the luck of a few episodes."""


class T2SPOGAE(OnScaledRewards):
    """GRPO's advantage, plus GAE on the values that the estimator predicts. No states are merged."""

    class Options(Algorithm.Options):
        weight: float = Field(3.0, ge=0)
        """The most that the credit's root mean square can be."""
        lam: float = Field(0.8, ge=0, le=1)
        """GAE's lambda."""
        gamma: float | None = Field(None, ge=0, le=1)
        """A fixed discount. Unset: one that fades as fewer episodes run out of steps."""

    options: Options

    def advantages(self, batch: Batch) -> Advantages:
        outcome = outcome_advantage(batch.episodes, self.config)
        steps = self.scaled(batch.episodes, self.options.gamma)
        self.remember(batch.episodes)
        prior = batch.estimates.prior
        if not prior:
            return Advantages(outcome, credit=np.zeros(len(outcome)), no_credit="no_prediction")
        values = corrected(prior.before, batch.episodes, steps)
        gae = self._gae(batch.episodes, steps, values, deviations(steps.earned + prior.before) * spreads(steps))
        credit = self.options.weight * normalized(gae, steps)
        return Advantages(
            outcome + credit,
            {"gamma": steps.gamma.min()},
            credit=credit,
            no_credit="tied",
            state_values=values,
            action_values=steps.rewards + steps.gamma * next_values(values, batch.episodes),
            terms={"the outcome": outcome, "gae": credit},
            gae=gae,
            gae_decay=steps.gamma * self.options.lam,
        )

    def history_labels(self, batch: Batch) -> Floats:
        """The lambda-returns, or without predictions the plain ones."""
        steps = self.scaled(batch.episodes, self.options.gamma)
        if prior := batch.estimates.prior:
            return prior.before + self._gae(batch.episodes, steps, prior.before)
        return discounted_sums(steps.rewards, batch.episodes, steps.gamma)

    def _gae(self, episodes: list[Episode], steps: Discounted, values: Floats, deviation: Floats | float = 1) -> Floats:
        delta = steps.rewards + steps.gamma * next_values(values, episodes) - values
        return discounted_sums(delta / deviation, episodes, steps.gamma * self.options.lam)


def corrected(predicted: Floats, episodes: list[Episode], steps: Discounted) -> Floats:
    """The predicted values, moved towards the returns of their group.

    An error in a task's level cancels in every step but the last. So values that are too low favour ending at once.
    """
    returns = discounted_sums(steps.rewards, episodes, steps.gamma)
    values = predicted + GROUP_CORRECTION * mean_among(returns - predicted, steps.group)
    return values.clip(returns.min(), returns.max())  # from a value below all returns, even a loss would be a gain


def deviations(expected: Floats) -> Floats:
    """For each expected return, the deviation of a win or a loss that has it as the mean; about 1 at even odds.

    GRPO divides by a group's deviation so that hard tasks count; this does so for states. Far from success values are
    tiny, and so is any step's effect on them. Without it, the last few steps of a success get nearly all the credit.
    """
    chance = expected.clip(0, 1)
    return 2 * np.sqrt(chance * (1 - chance) + MIN_VARIANCE)


def spreads(steps: Discounted) -> Floats:
    """For each step, about twice the deviation of its group's returns. It goes smoothly to 1 as they near a tie.

    As in GRPO, a group of close scores then counts as much as one of wins and losses. Without it, a policy on partial
    scores learns to avoid the large losses, and stops short of the last few points. Wins and losses give about 1.
    """
    group = steps.group[~steps.goes_on]
    deviation = np.sqrt(mean_among((steps.returns - mean_among(steps.returns, group)) ** 2, group))
    by_episode = (2 * deviation**3 + NEAR_TIE**2) / (deviation**2 + NEAR_TIE**2)
    return by_episode[np.cumsum(~steps.goes_on) - ~steps.goes_on]


def normalized(gain: Floats, steps: Discounted) -> Floats:
    """Gains over the predicted values as credit: over their root mean square, bounded, and times the contrast."""
    return contrast(steps.returns) * np.clip(gain / np.hypot(np.sqrt(np.mean(gain**2)), MIN_RMS), -BOUND, BOUND)


def contrast(returns: Floats) -> float:
    """Nearly 1, until the returns near a tie. Gains are then only the estimator's errors, so it falls to 0."""
    return float(returns.std() / (returns.std() + HALF_CONTRAST))
