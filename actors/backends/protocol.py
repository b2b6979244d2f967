"""What the trainer needs from the place where its work runs."""

from typing import Any, Protocol

from actors.workers.memory import RoundSummary, Ties
from t2spo_ray.types import Assignment, Metrics

Future = Any
"""A stage's result, as the next stage gets it: the value itself in one process, and an object reference on Ray."""


class StateLost(Exception):
    """The learner or the memory is gone, with its state. The run goes back to its last checkpoint."""


class Backend(Protocol):
    """The rollout workers, the memory and the learner. Any method may raise `StateLost`."""

    @property
    def workers(self) -> int:
        """The number of rollout workers that are ready."""

    def restore(self, round: int) -> None:
        """Start whatever is not running, and put the learner and the memory back to the checkpoint of a round."""

    def start(self, assignments: list[Assignment]) -> Future:
        """Start a rollout of these assignments. It may keep running while the other stages work."""

    def is_played(self, rollout: Future) -> bool:
        """Whether all of a rollout's episodes are there, so that `finish` would not wait."""

    def finish(self, rollout: Future, earlier: Future = None) -> Future:
        """The episodes of a rollout, once all are played, with the other groups of any `earlier` episodes.

        A request to stop raises `Stopped` here.
        """

    def ties(self, episodes: Future) -> Ties:
        """The groups whose returns are all equal."""

    def transcript(self, episodes: Future) -> str:
        """One of the episodes, as the model saw it."""

    def read(self, episodes: Future) -> Future:
        """The learner's `Readings` of the episodes."""

    def credit(self, round: int, episodes: Future, readings: Future) -> tuple[Future, RoundSummary]:
        """The `ScoredBatch`, which is stored and enters the history; and its summary."""

    def update(self, batch: Future) -> Metrics:
        """Train on a scored batch."""

    def broadcast(self, version: int) -> None:
        """Give the rollout workers the learner's weights."""

    def probe(self) -> None:
        """Raise unless the engines' log-probabilities on a few test prompts match the learner's."""

    def tool_share(self) -> float:
        """The share of the rollouts' time in which the engines have waited for environments, tools or agents."""

    def record_evaluation(self, round: int, episodes: Future) -> Metrics:
        """Store held-out episodes, and return their metrics."""

    def undo_after(self, round: int) -> bool:
        """After an error, roll the state back to the end of this round. Returns whether that was possible."""

    def save(self, into: str) -> None:
        """Write the memory and the learner into a checkpoint's draft."""

    def close(self) -> None:
        """Shut the engines and the environments down."""
