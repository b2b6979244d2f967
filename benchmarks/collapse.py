"""Takes T2SPO's formula apart, to find what makes it ruin a policy. Each class is an algorithm:

    t2spo train study algorithm.name=benchmarks/collapse.py:Formula credit.weight=1 credit.gate_by=constant

A loop is the steps between two visits of an episode to one state. It achieves nothing, so it should earn nothing.
"""

import numpy as np

from t2spo_ray import Advantages, Algorithm, Batch, Needs
from t2spo_ray.method.outcome import outcome_advantage
from t2spo_ray.method.transitions import Transitions
from t2spo_ray.types import Floats, episode_lengths


class Formula(Algorithm):
    """The formula as it is. It logs what loops earn, and how far the predicted distance falls along them."""

    needs = Needs(estimator=True)

    def credit(self, batch: Batch) -> Floats:
        return batch.estimates.credit

    def advantages(self, batch: Batch) -> Advantages:
        credit, distance, metrics = self.credit(batch), batch.estimates.distance, {}
        if (found := loops(batch)) and batch.estimates.mask.any():
            metrics["loop_credit"] = float(np.mean([credit[start:end].sum() for start, end in found]))
            metrics["loop_drop"] = float(np.mean([distance[start] - distance[end] for start, end in found]))
        return Advantages(outcome_advantage(batch.episodes, self.config) + credit, metrics)


class Linear(Formula):
    """Without asinh and the clip, so that credit adds up to the drop in distance along any path."""

    def credit(self, batch: Batch) -> Floats:
        distance, given = batch.estimates.distance, batch.estimates.credit != 0
        after = np.roll(distance, -1)
        after[np.cumsum(episode_lengths(batch.episodes)) - 1] = 0
        drop = np.where(given, distance - after, 0)
        return drop / np.sqrt(np.mean(drop[batch.estimates.mask] ** 2)) if given.any() else drop


class Centred(Formula):
    """With the batch's mean credit taken from the credited steps, so that changing the observation earns nothing."""

    def credit(self, batch: Batch) -> Floats:
        credit, given = batch.estimates.credit, batch.estimates.credit != 0
        return credit - given * credit[given].mean() if given.any() else credit


def loops(batch: Batch) -> list[tuple[int, int]]:
    """The first step of each loop, and the step after its last."""
    member = np.repeat(range(len(batch.episodes)), episode_lengths(batch.episodes))
    last_visit: dict[tuple[int, int], int] = {}
    found = []
    for at, place in enumerate(zip(member, Transitions.of(batch.episodes).source, strict=True)):
        if place in last_visit:
            found.append((last_visit[place], at))
        last_visit[place] = at
    return found
