"""Variants of our algorithms, for the comparison: `algorithm.name=benchmarks/arms.py:CLASS`."""

from dataclasses import replace

import numpy as np

from t2spo_ray import Advantages, Batch
from t2spo_ray.method.gae import T2SPOGAE
from t2spo_ray.method.graph import T2SPOGraph
from t2spo_ray.method.outcome import next_values
from t2spo_ray.types import Floats


class Constant(T2SPOGAE):
    """`t2spo-gae` with one value for every state, fully trusted. What it lacks is what the estimator earns."""

    def advantages(self, batch: Batch) -> Advantages:
        return super().advantages(_with_one_value(batch))

    def history_labels(self, batch: Batch) -> Floats:
        return super().history_labels(_with_one_value(batch))


class NoIdentity(T2SPOGraph):
    """`t2spo-graph` as it is on an environment that declares no identity for its states."""

    def advantages(self, batch: Batch) -> Advantages:
        return super().advantages(_without_keys(batch))

    def history_labels(self, batch: Batch) -> Floats:
        return super().history_labels(_without_keys(batch))


def _with_one_value(batch: Batch) -> Batch:
    prior = batch.estimates.prior
    if not prior:
        return batch
    values = np.full_like(prior.before, prior.before.mean())
    constant = replace(prior, before=values, after=next_values(values, batch.episodes), trust=1.0)
    return replace(batch, estimates=replace(batch.estimates, prior=constant))


def _without_keys(batch: Batch) -> Batch:
    episodes = [replace(each, steps=[replace(step, key="") for step in each.steps]) for each in batch.episodes]
    return replace(batch, episodes=episodes)
