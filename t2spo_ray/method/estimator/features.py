"""The interface between states and a regressor's rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from t2spo_ray.types import Episode, Floats, StateView, Step

COUNTERS = 2
"""How many columns at the end of a row are counters: the step index, then the round."""
STEP = -COUNTERS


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
    taken: tuple[str, ...] = ()
    """The episode's earlier actions."""


class Features(Protocol):
    """Turns states into numbers."""

    def rows(self, states: Sequence[State]) -> Floats:
        """A row for each state, ending in the counters. It does not depend on the other states beyond rounding."""


def pre_action_states(episodes: list[Episode]) -> list[State]:
    """The state before each step of the episodes."""
    return [_state(each, at, step.observation, step) for each in episodes for at, step in enumerate(each.steps)]


def cut_off_states(episodes: list[Episode]) -> list[State]:
    """The state after each episode that has a `cut_off`."""
    return [
        replace(_state(each, len(each.steps), each.final_observation, each.final), texts=each.cut_off.state)
        for each in episodes
        if each.cut_off
    ]


def indistinct_share(episodes: list[Episode], rows: Floats) -> dict[str, float]:
    """The metric `indistinct`: of the steps that changed the observation, the share that left the features the same."""
    changed = np.array(
        [
            at + 1 < len(each.steps) and step.observation != each.steps[at + 1].observation
            for each in episodes
            for at, step in enumerate(each.steps)
        ]
    )
    same = (rows == np.roll(rows, -1, axis=0))[:, :-COUNTERS].all(axis=1)
    return {"indistinct": float(same[changed].mean())} if changed.any() else {}


def _state(episode: Episode, at: int, observation: str, view: Step | StateView) -> State:
    taken = tuple(step.action for step in episode.steps[:at])
    return State(view.state, at, episode.assignment.round, episode.goal, observation, view.actions, taken)
