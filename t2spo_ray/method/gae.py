"""`t2spo-gae`: the estimator in the place of PPO's critic, with nothing to train.

    delta_t = r_t + gamma * V(s_{t+1}) - V(s_t)
    gae_t   = delta_t / deviation(s_t) + gamma * lam * gae_{t+1}
    A_t     = A_outcome + weight * trust * clip(gae_t / rms, -5, 5)

`V` is the frozen snapshot's prediction. Only after the batch is scored do its lambda-returns enter the history.
"""

from dataclasses import replace

import numpy as np
from pydantic import Field

from t2spo_ray.method.algorithm import Algorithm
from t2spo_ray.method.discounting import Discounted
from t2spo_ray.method.outcome import discounted_sums, next_values, outcome_advantage
from t2spo_ray.method.transitions import mean_among
from t2spo_ray.types import Advantages, Batch, Floats, Needs, Prior

LAMBDA = 0.8
BOUND = 5.0
"""Clip loosely: a tight clip favours the most frequent outcome over the best expected one."""
MIN_RMS = 0.06
"""As a share of the widest spread of returns. Where all episodes end alike, errors must not grow to full size."""
MIN_VARIANCE = 0.01
"""On a scale where returns are between 0 and 1. So a step counts at most five times as much as another."""


class T2SPOGAE(Algorithm):
    """GRPO's advantage, plus GAE on the values that the estimator predicts. No states are merged."""

    needs = Needs(estimator=True, prior=True)

    class Options(Algorithm.Options):
        weight: float = Field(3.0, ge=0)
        """The credit's root mean square at full trust."""
        lam: float | None = Field(None, ge=0, le=1)
        """GAE's lambda. Unset: 0.8, or 1 with graded scores, where the estimator's bias outweighs their noise."""
        gamma: float | None = Field(None, ge=0, le=1)
        """A fixed discount. Unset: one that fades as fewer episodes run out of steps."""

    options: Options

    def advantages(self, batch: Batch) -> Advantages:
        outcome = outcome_advantage(batch.episodes, self.config)
        steps = Discounted.of(batch.episodes, self.config, self.options.gamma)
        prior = levelled_prior(batch, steps)
        if not prior:
            return Advantages(outcome, credit=np.zeros(len(outcome)), no_credit="no_prediction")
        deviation = 1.0 if steps.are_graded else deviations(prior)
        credit = self.options.weight * trusted(self._gae(batch, steps, prior, deviation), prior, steps)
        return Advantages(
            outcome + credit,
            {"gamma": steps.gamma.min()},
            credit=credit,
            no_credit="tied" if prior.trust else "gated",
            state_values=prior.before,
            action_values=steps.rewards + steps.gamma * prior.after,
        )

    def history_labels(self, batch: Batch) -> Floats:
        """The lambda-returns, or without predictions the plain ones."""
        steps = Discounted.of(batch.episodes, self.config, self.options.gamma)
        if prior := levelled_prior(batch, steps):
            return prior.before + self._gae(batch, steps, prior)
        return discounted_sums(steps.rewards, batch.episodes, steps.gamma)

    def _gae(self, batch: Batch, steps: Discounted, prior: Prior, deviation: Floats | float = 1.0) -> Floats:
        delta = steps.rewards + steps.gamma * prior.after - prior.before
        lam = self.options.lam
        if lam is None:
            lam = 1.0 if steps.are_graded else LAMBDA
        return discounted_sums(delta / deviation, batch.episodes, steps.gamma * lam)


def deviations(prior: Prior) -> Floats:
    """For each state, the deviation of a win or a loss that has its value as the mean; about 1 at even odds.

    GRPO divides by a group's deviation so that hard tasks count; this does so for states. Far from success values are
    tiny, and so is any step's effect on them. Without it, the last few steps of a success get nearly all the credit.
    """
    chance = ((prior.before - prior.lowest) / prior.spread).clip(0, 1)
    return 2 * np.sqrt(chance * (1 - chance) + MIN_VARIANCE)


def levelled_prior(batch: Batch, steps: Discounted) -> Prior | None:
    """The batch's predictions. With graded scores, they are fitted to the returns: a level for each group, one slope.

    Predictions lag behind a policy that improves, and miss how hard a task is. That error would swamp the differences
    between scores. Where episodes only win or lose, a group's mean is too rough to correct it.
    """
    prior = batch.estimates.prior
    if not (prior and steps.are_graded):
        return prior
    returns = discounted_sums(steps.rewards, batch.episodes, steps.gamma)
    level = mean_among(returns, steps.group)
    centred = prior.before - mean_among(prior.before, steps.group)
    slope = np.clip(centred @ (returns - level) / (centred @ centred or 1), 0, 1)
    before = level + slope * centred
    return replace(prior, before=before, after=next_values(before, batch.episodes))


def trusted(gain: Floats, prior: Prior, steps: Discounted) -> Floats:
    """Gains over the predicted values as credit: over their root mean square, bounded, and times trust.

    That is the batch's, or with graded scores the group's. Else the groups whose scores are close would not count.
    """
    square = mean_among(gain**2, steps.group) if steps.are_graded else np.mean(gain**2)
    unit = np.maximum(np.sqrt(square), MIN_RMS * prior.spread)
    return np.asarray(prior.trust * np.clip(gain / unit, -BOUND, BOUND))
