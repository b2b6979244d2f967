"""The interface between states and a regressor's rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from t2spo_ray.types import Episode, Floats

COUNTERS = 2
"""How many columns at the end of a row are counters: the step index, then the round."""


@dataclass(frozen=True)
class State:
    """What the estimator may know of a state: nothing of the action that was then taken."""

    texts: tuple[str, ...]
    """One for each of `estimator.state_fields`."""
    step: int
    round: int


class Features(Protocol):
    """Turns states into numbers."""

    def rows(self, states: Sequence[State]) -> Floats:
        """One row for each state, which does not depend on the other states beyond rounding."""


def pre_action_states(episodes: list[Episode]) -> list[State]:
    """The state before each step of the episodes."""
    return [State(step.state, at, each.assignment.round) for each in episodes for at, step in enumerate(each.steps)]


def cut_off_states(episodes: list[Episode]) -> list[State]:
    """The state after each episode that has a `cut_off`."""
    return [State(each.cut_off.state, len(each.steps), each.assignment.round) for each in episodes if each.cut_off]
