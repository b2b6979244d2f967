"""The state values behind a group's graph credit, solved again and checked against the credit that was stored."""

from dataclasses import dataclass, replace

import numpy as np

from t2spo_ray.method.graph import Graph, T2SPOGraph
from t2spo_ray.method.outcome import step_rewards
from t2spo_ray.method.transitions import Transitions, mean_among
from t2spo_ray.monitoring.report.stored import StoredGroup
from t2spo_ray.types import Batch, Flags, Floats, Prior, episode_lengths

NEGLIGIBLE = 1e-6
"""A smaller effect of a prediction on a number counts as none."""
TOLERANCE = 1e-4
"""How far recomputed credit may be from the stored credit."""


@dataclass(frozen=True)
class Solution:
    """One of the two terms of graph credit: with the prior, or without. A value that cannot be recovered is NaN."""

    share: float
    """The term's weight in the credit: the trust, or 1 less the trust."""
    gamma: float
    values: Floats
    """V, by state."""
    action_values: Floats
    """Q, by step."""


@dataclass(frozen=True)
class GraphValues:
    """What training solved for a group. A term whose share was 0 is None."""

    plain: Solution | None
    with_prior: Solution | None = None
    prior: Floats | None = None
    """The estimator's prediction, by state."""


def graph_values(group: StoredGroup, graph: Transitions, algorithm: Graph, trust: float | None) -> GraphValues | None:
    """The group's values, or None if the algorithm does not give the stored credit from them.

    `trust` is the round's `estimator/trust`, or None if that is not logged.
    """
    reward, gamma = step_rewards(group.episodes, algorithm.config), algorithm.options.gamma
    values = graph.values(reward, gamma)
    plain = Solution(1.0, gamma, values, graph.action_values(reward, gamma, values))
    if not isinstance(algorithm, T2SPOGraph) or np.isnan(group.prior).any():
        return GraphValues(plain) if _agrees(group, algorithm, None).all() else None
    if trust is None:
        return None

    recovery = _Recovery(group, graph, algorithm, trust)
    prior, values, action_values = recovery.solution()
    checkable = np.isfinite(mean_among(action_values - values[graph.source], graph.source)) | (not trust)
    if not _agrees(group, algorithm, recovery.prior(recovery.cut_off_priors))[checkable].all():
        return None
    with_prior = Solution(trust, algorithm.prior_gamma, values, action_values)
    return GraphValues(replace(plain, share=1 - trust) if trust < 1 else None, with_prior if trust else None, prior)


def _credit(group: StoredGroup, algorithm: Graph, prior: Prior | None) -> Floats:
    credit = algorithm.advantages(Batch(group.episodes, replace(group.estimates, prior=prior))).credit
    assert credit is not None
    return credit


def _agrees(group: StoredGroup, algorithm: Graph, prior: Prior | None) -> Flags:
    return np.abs(_credit(group, algorithm, prior) - group.estimates.credit) < TOLERANCE


class _Recovery:
    """The predictions for the states that cut-offs ended in, which episode files lack, solved from the stored credit.

    Values are linear in those predictions, and each step's credit is a linear equation in the values. Where the
    equations leave a prediction free, so is every number that depends on it.
    """

    def __init__(self, group: StoredGroup, graph: Transitions, algorithm: T2SPOGraph, trust: float) -> None:
        self._group, self._graph, self._algorithm, self._trust = group, graph, algorithm, trust
        self._reward = step_rewards(group.episodes, algorithm.config)
        self._last = np.cumsum(episode_lengths(group.episodes)) - 1
        self._cut_offs = self._last[[episode.ending == "truncated" for episode in group.episodes]]
        count = len(self._cut_offs)
        # Each array has a first row for predictions of 0, and then a row for the effect of each prediction.
        rows = zip(*map(self._solve, np.r_[np.zeros((1, count)), np.eye(count)]), strict=True)
        self._linear = [np.r_[each[:1], each[1:] - each[0]] for each in map(np.array, rows)]
        self.cut_off_priors, self._free = np.zeros(count), np.eye(count)
        if count and trust and algorithm.options.weight:
            self._fit()

    def prior(self, cut_off_priors: Floats) -> Prior:
        """The stored predictions, completed with these."""
        after = np.roll(self._group.prior, -1)
        after[self._last] = 0
        after[self._cut_offs] = cut_off_priors
        return Prior(self._group.prior, after, self._trust)

    def solution(self) -> list[Floats]:
        """The prior and V of each state, and Q of each step, with NaN for those that the credit leaves free."""
        return [
            np.where(
                (np.abs(self._free @ each[1:]) > NEGLIGIBLE).any(axis=0), np.nan, np.r_[1, self.cut_off_priors] @ each
            )
            for each in self._linear
        ]

    def _solve(self, cut_off_priors: Floats) -> tuple[Floats, Floats, Floats]:
        graph, options, prior = self._graph, self._algorithm.options, self.prior(cut_off_priors)
        states = np.r_[graph.source, graph.target]
        predicted = np.bincount(states, np.r_[prior.before, prior.after]) / np.bincount(states).clip(min=1)
        values = graph.values(self._reward, self._algorithm.prior_gamma, predicted, options.strength)
        return predicted, values, graph.action_values(self._reward, self._algorithm.prior_gamma, values)

    def _fit(self) -> None:
        source, options, (_, values, action_values) = self._graph.source, self._algorithm.options, self._linear
        plain = _credit(self._group, self._algorithm, None)
        scaled = (self._group.estimates.credit - (1 - self._trust) * plain) / (self._trust * options.weight)
        # `scaled` is Q - V over the floor, or in a state whose rms was larger, over that rms. There it gives only the
        # direction of Q - V among the state's steps, so the equation is that the rest of Q - V is 0.
        over_rms = mean_among(scaled**2, source) > 1 - NEGLIGIBLE
        gains = action_values - values[:, source]
        sides = np.array([gain - over_rms * scaled * mean_among(scaled * gain, source) for gain in gains])
        wanted = np.where(over_rms, 0, options.floor * scaled) - sides[0]
        left, strengths, right = np.linalg.svd(sides[1:].T, full_matrices=False)
        fixed = strengths > NEGLIGIBLE
        self.cut_off_priors, self._free = (wanted @ left[:, fixed] / strengths[fixed]) @ right[fixed], right[~fixed]
