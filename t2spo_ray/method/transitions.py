"""A batch as a graph: the episodes of a group are merged wherever they pass through the same state."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import spsolve

from t2spo_ray.types import Episode, Floats, StateView, Step

Numbers = NDArray[np.int64]

END = 0
"""The state after a success or a failure. Its value is 0."""


@dataclass(frozen=True)
class Transitions:
    """For each step of a batch, the numbers of its state, of the state after it, and of its (state, action) pair."""

    source: Numbers
    target: Numbers
    edge: Numbers

    @classmethod
    def of(cls, episodes: list[Episode]) -> "Transitions":
        """The transitions of these episodes.

        States are one if they are in one group and have the same declared identity. A state with none is its whole
        history, since states that only read the same may differ in all that matters.
        """
        states: dict[Hashable, int] = {None: END}
        source: list[int] = []
        target: list[int] = []
        histories: dict[Hashable, int] = {}
        for episode in episodes:
            views: list[Step | StateView] = [*episode.steps, episode.final]
            taken = [*(step.action for step in episode.steps), ""]
            keys: list[Hashable] = []
            before: Hashable = None
            for observation, view, action in zip(episode.observations, views, taken, strict=True):
                history = histories.setdefault((before, observation, view.actions), len(histories))
                keys.append((episode.assignment.group, episode.assignment.task, view.key or history))
                before = (history, action)
            if episode.ending != "truncated":
                keys[-1] = None
            path = [states.setdefault(key, len(states)) for key in keys]
            source += path[:-1]
            target += path[1:]
        actions = (step.action for episode in episodes for step in episode.steps)
        return cls(np.array(source, np.int64), np.array(target, np.int64), numbered(zip(source, actions, strict=True)))

    @property
    def states(self) -> int:
        """The number of states, `END` included."""
        return 1 + int(max(self.source.max(initial=0), self.target.max(initial=0)))

    def values(
        self, reward: Floats, gamma: Floats | float, prior: Floats | None = None, strength: float = 0.0
    ) -> Floats:
        """Each state's expected discounted return, if play goes on from it as it did in the batch.

            V(s) = (sum of r + gamma * V(s') over the steps from s  +  strength * prior(s)) / (visits(s) + strength)

        A state that no step left has its prior, or 0 without one.
        """
        visits = np.bincount(self.source, minlength=self.states)
        weight = np.where(visits > 0, strength, 1.0)
        known = np.bincount(self.source, reward, self.states) + (0 if prior is None else weight * prior)
        moves = sparse.csc_array((np.full(len(reward), gamma), (self.source, self.target)), (self.states, self.states))
        return spsolve(sparse.diags_array(visits + weight, format="csc") - moves, known)

    def action_values(self, reward: Floats, gamma: Floats | float, values: Floats) -> Floats:
        """For each step, the mean of `r + gamma * V(s')` over the tries of its action there, so luck earns nothing."""
        return mean_among(reward + gamma * values[self.target], self.edge)


def numbered(keys: Iterable[Hashable]) -> Numbers:
    """A number for each key, counting up from 0, which equal keys share."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)


def mean_among(values: Floats, sets: Numbers) -> Floats:
    """For each value, the mean of those with the same number in `sets`."""
    return np.bincount(sets, values)[sets] / np.bincount(sets)[sets]
