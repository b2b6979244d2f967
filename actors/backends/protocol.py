"""What the trainer needs from the place where its work runs."""

from typing import Protocol, TypeVar

from t2spo_ray.monitoring.episode_table import Rows
from t2spo_ray.types import Assignment, Metrics

ScoredBatch = TypeVar("ScoredBatch")
"""A backend's own way to name a batch with its estimates: the data itself, or a reference to it."""


class StateLost(Exception):
    """The learner or the memory is gone, with its state. The run goes back to its last checkpoint."""


class Backend(Protocol[ScoredBatch]):
    """The rollout workers, the memory and the learner. Any method may raise `StateLost`."""

    @property
    def workers(self) -> int:
        """The number of rollout workers that are ready."""

    def restore(self, round: int) -> None:
        """Start whatever is not running, and put everything back to the checkpoint of a round."""

    def collect(self, assignments: list[Assignment]) -> None:
        """Play the assignments, and leave the episodes with the memory. A request to stop raises `Stopped` here."""

    def score(self, round: int) -> tuple[ScoredBatch, tuple[Metrics, Rows]]:
        """Score the collected training batch, then admit it to the history. Returns it, its metrics and a sample."""

    def update(self, batch: ScoredBatch, prefetch: list[Assignment] | None = None) -> Metrics:
        """Train on a batch. `prefetch` may be played meanwhile, by the old weights; `collect` then finds it done."""

    def record_advantages(self, round: int) -> tuple[Metrics, Rows]:
        """Add the update's advantages to the stored batch. Returns the final credit's metrics, and a sample."""

    def broadcast(self, version: int) -> None:
        """Give the rollout workers the learner's weights."""

    def record_evaluation(self, round: int) -> Metrics:
        """Store the collected held-out episodes, and return their metrics."""

    def undo_after(self, round: int) -> bool:
        """After an error, take back what the next round did. Returns whether that could be done."""

    def save(self, into: str) -> None:
        """Write the memory and the learner into a checkpoint's draft."""

    def close(self) -> None:
        """Shut the engines and the environments down."""
