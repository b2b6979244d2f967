"""The interface between states and a regressor's rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Protocol

import numpy as np

from t2spo_ray.types import Episode, Floats, StateView, Step

COUNTERS = 2
"""How many columns at the end of a row are counters: the step index, then the round."""
STEP, ROUND = range(-COUNTERS, 0)


@dataclass(frozen=True)
class State:
    """What the estimator may know of a state: nothing of the action that was then taken."""

    texts: tuple[str, ...]
    """One for each of `estimator.state_fields`."""
    step: int
    round: int
    goal: str = ""
    observation: str = ""
    commands: tuple[str, ...] = ()
    actions: tuple[str, ...] = ()
    """The episode's actions, of which only the first `step` may be read. Its states share them, to save memory."""


class Features(Protocol):
    """Turns states into numbers."""

    def rows(self, states: Sequence[State]) -> Floats:
        """A row for each state, ending in the counters. It does not depend on the other states beyond rounding."""


def pre_action_states(episodes: list[Episode]) -> list[State]:
    """The state before each step of the episodes."""
    return [state for each in episodes for state in _states(each)[: len(each.steps)]]


def cut_off_states(episodes: list[Episode]) -> list[State]:
    """The state after each episode that has a `cut_off`."""
    return [replace(_states(each)[-1], texts=each.cut_off.state) for each in episodes if each.cut_off]


def indistinct_share(episodes: list[Episode], rows: Floats) -> dict[str, float]:
    """The metric `indistinct`: of the steps that changed the observation, the share that left the features the same."""
    seen = (episode.observations[:-1] for episode in episodes)
    changed = np.array([before != after for own in seen for before, after in pairwise([*own, own[-1]])])
    same = (rows == np.roll(rows, -1, axis=0))[:, :-COUNTERS].all(axis=1)
    return {"indistinct": float(same[changed].mean())} if changed.any() else {}


def _states(episode: Episode) -> list[State]:
    """The state before each step, and the one after the last."""
    actions = tuple(step.action for step in episode.steps)
    seen = [*(step.observation for step in episode.steps), episode.final_observation]
    views: list[Step | StateView] = [*episode.steps, episode.final]
    return [
        State(view.state, at, episode.assignment.round, episode.goal, seen[at], view.actions, actions)
        for at, view in enumerate(views)
    ]
