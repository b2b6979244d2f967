"""The memory actor."""

from functools import cached_property
from typing import TYPE_CHECKING

from actors.workers.base import Actor
from t2spo_ray.method.registry import load_algorithm
from t2spo_ray.monitoring.episode_table import Rows, sample_rows
from t2spo_ray.monitoring.metrics import credit_metrics, outcome_metrics
from t2spo_ray.types import Episode, Estimates, Metrics

if TYPE_CHECKING:
    from t2spo_ray.method.estimator.memory import Memory


class MemoryActor(Actor):
    """The owner of a round's episodes, of the estimator's `Memory` and of the episode files."""

    _held: dict[str, dict[int, Episode]]
    """The episodes that have arrived, by phase and by place in the batch."""
    _encoded: int

    def restore(self, checkpoint: str | None) -> None:
        """Drop any episodes held, and put the history back to a checkpoint or to the run's start."""
        self._held, self._encoded = {"train": {}, "eval": {}}, 0
        if self._memory and checkpoint:
            with self._run.store.reading(f"{checkpoint}/memory") as folder:
                self._memory.restore(folder)
        elif self._memory:
            self._memory.restore(None)
            if self._job.seed_episodes:
                self._memory.seed([*self._job.seed_episodes])

    def add_episodes(self, start: int, episodes: list[Episode]) -> None:
        """Take a part of a batch, whose first episode has the place `start`.

        Groups are encoded as they arrive, but in order: an embedding's last bits depend on the texts beside it.
        """
        self._held["eval" if episodes[0].assignment.held_out else "train"].update(enumerate(episodes, start))
        held, size = self._held["train"], self._config.rollout.group_size
        while self._memory and held.keys() >= {*(places := range(self._encoded, self._encoded + size))}:
            self._memory.encoder.encode([text for at in places for step in held[at].steps for text in step.state])
            self._encoded += size

    def score(self, round: int) -> tuple[tuple[list[Episode], Estimates], tuple[Metrics, Rows]]:
        """Score and store the training batch. Returns it with its estimates; and its metrics, with episodes to show."""
        episodes, self._encoded = self._take("train"), 0
        scores = self._memory.score(episodes) if self._memory else Estimates.none(episodes)
        metrics = self._record("train", round, episodes, scores) | credit_metrics(scores)
        if self._memory:
            metrics |= {f"estimator/{key}": value for key, value in self._memory.report.items()}
        return (episodes, scores), (metrics, sample_rows(episodes, scores, self._config.wandb.episodes))

    def prepare_snapshot(self) -> None:
        """Build the next snapshot, while the learner works."""
        if self._memory:
            self._memory.snapshot()

    def record_evaluation(self, round: int) -> Metrics:
        """Store an evaluation's episodes, and return their metrics. They never reach the estimator."""
        episodes = self._take("eval")
        return self._record("eval", round, episodes, Estimates.none(episodes))

    def save(self, checkpoint: str) -> None:
        """Write the history into a checkpoint's draft."""
        if self._memory:
            with self._run.store.writing(f"{checkpoint}/memory") as folder:
                self._memory.save(folder)

    @cached_property
    def _memory(self) -> "Memory | None":
        if not self._job.needs.estimator:
            return None
        from t2spo_ray.method.estimator.memory import Memory

        config = self._job.inputs.localize(self._config, "estimator.encoder", "estimator.checkpoint", "algorithm.name")
        return Memory(config.estimator, config.credit, self._device, load_algorithm(config.algorithm))

    def _take(self, phase: str) -> list[Episode]:
        held, self._held[phase] = self._held[phase], {}
        return [held[place] for place in sorted(held)]

    def _record(self, phase: str, round: int, episodes: list[Episode], scores: Estimates) -> Metrics:
        from t2spo_ray.runs.episode_file import encode_episodes

        self._run.store.write(self._run.episodes(phase, round), encode_episodes(episodes, scores))
        return outcome_metrics(phase, episodes)
