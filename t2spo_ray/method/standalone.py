"""Step credit for episodes from any trainer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from t2spo_ray.config import CreditConfig, EstimatorConfig
from t2spo_ray.types import NO_REPLY, Assignment, Ending, Episode, Floats, Step

DEEDS = 10


@dataclass(frozen=True)
class Trajectory:
    """One episode from any trainer, as text."""

    task: str
    """The task, in words."""
    observations: Sequence[str]
    """The one before each action, and the one after the last."""
    actions: Sequence[str]
    ending: Ending
    """`success`, `failure`, or `truncated` by a step limit."""
    states: Sequence[Sequence[str]] | None = None
    """Texts that describe the state before each action. Unset: the task, the last ten actions and the observation."""

    def __post_init__(self) -> None:
        steps = len(self.actions)
        if not steps or len(self.observations) != steps + 1 or isinstance(self.actions, str):
            raise ValueError(
                f"need a list of actions and one more observation, not {steps} and {len(self.observations)}"
            )
        if self.ending not in ("success", "failure", "truncated"):
            raise ValueError(f"ending must be success, failure or truncated, not {self.ending!r}")
        if self.states is not None and (len(self.states) != steps or any(isinstance(s, str) for s in self.states)):
            raise ValueError(f"states must have a list of texts for each of the {steps} actions")


class Creditor:
    """T2SPO's credit for the episodes of any trainer. It keeps the success history between calls.

    The options are the keys of `estimator`, such as `checkpoint` and `min_support`.
    """

    def __init__(self, credit: CreditConfig | None = None, device: str = "cpu", **options: Any) -> None:
        from t2spo_ray.method.estimator.memory import Memory

        self.memory = Memory(EstimatorConfig(**options), credit or CreditConfig(), device)
        self._round, self._fields = 0, set[int]()

    def score(self, batch: Sequence[Trajectory]) -> list[Floats]:
        """Each step's credit, to add to its advantage. Call it once a round, with all its training episodes."""
        episodes = [_episode(trajectory, self._round + 1) for trajectory in batch]
        if len(fields := self._fields | {len(step.state) for episode in episodes for step in episode.steps}) > 1:
            raise ValueError(f"every state must have the same number of texts, not {sorted(fields)}")
        credit = self.memory.score(episodes).credit
        self._round, self._fields = self._round + 1, fields
        return np.split(credit, np.cumsum([len(episode.steps) for episode in episodes], dtype=int))[:-1]


def _episode(trajectory: Trajectory, round: int) -> Episode:
    steps = []
    for at, (seen, action) in enumerate(zip(trajectory.observations, trajectory.actions, strict=False)):
        deeds = ", ".join(trajectory.actions[max(0, at - DEEDS) : at]) or "nothing"
        state = tuple(trajectory.states[at]) if trajectory.states else (trajectory.task, deeds, seen)
        steps.append(Step(seen, state, NO_REPLY.ids, NO_REPLY, "", action, False, True, 0))
    return Episode(
        Assignment(trajectory.task, round, 0, 0, 0, 1.0), steps, trajectory.ending, trajectory.observations[-1]
    )
