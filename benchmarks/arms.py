"""`t2spo-gae` with parts taken out, for the ablations: `algorithm.name=benchmarks/arms.py:CLASS`.

All lack the group's spread, so compare the others with `NoSpread`.
"""

from dataclasses import replace
from unittest.mock import patch

import numpy as np

from t2spo_ray import Advantages, Batch
from t2spo_ray.method import gae
from t2spo_ray.method.gae import T2SPOGAE
from t2spo_ray.method.outcome import next_values
from t2spo_ray.types import Floats, Needs, Prior, by_episode


class NoSpread(T2SPOGAE):
    """A group of close scores counts for less than one of wins and losses."""

    def advantages(self, batch: Batch) -> Advantages:
        with patch.object(gae, "spreads", lambda _: 1.0):
            return super().advantages(batch)


class NoEstimator(NoSpread):
    """Every state has one value: the mean of the batch's returns from its states."""

    needs = Needs()

    def advantages(self, batch: Batch) -> Advantages:
        values = np.full(len(batch.steps), self.history_labels(batch).mean())
        prior = Prior(values, next_values(values, batch.episodes), trust=1.0)
        return super().advantages(replace(batch, estimates=replace(batch.estimates, prior=prior)))


class Shuffled(NoSpread):
    """Each episode's credit goes to its steps at random. What is lost was gained by telling steps apart."""

    def advantages(self, batch: Batch) -> Advantages:
        found = super().advantages(batch)
        own = batch_credit(found)
        rng = np.random.default_rng(batch.episodes[0].assignment.seed)
        credit = np.concatenate([*map(rng.permutation, by_episode(own, batch.episodes))])
        return replace(found, per_step=found.per_step - own + credit, credit=credit)


class NoOutcome(NoSpread):
    """The credit alone, without GRPO's advantage."""

    def advantages(self, batch: Batch) -> Advantages:
        found = super().advantages(batch)
        return replace(found, per_step=batch_credit(found))


class NoDeviation(NoSpread):
    """A change in value counts the same in every state."""

    def advantages(self, batch: Batch) -> Advantages:
        with patch.object(gae, "deviations", np.ones_like):
            return super().advantages(batch)


class NoCorrection(NoSpread):
    """The predictions are used as they are."""

    def advantages(self, batch: Batch) -> Advantages:
        with patch.object(gae, "GROUP_CORRECTION", 0):
            return super().advantages(batch)


def batch_credit(found: Advantages) -> Floats:
    assert found.credit is not None
    return found.credit
