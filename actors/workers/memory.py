"""The memory actor."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from actors.workers.base import Actor
from t2spo_ray.method.registry import load_algorithm
from t2spo_ray.method.runner import load_memory
from t2spo_ray.monitoring.episode_table import Rows, sample_rows
from t2spo_ray.monitoring.metrics import credit_metrics, outcome_metrics
from t2spo_ray.types import Advantages, Episode, Estimates, Metrics

if TYPE_CHECKING:
    import pyarrow as pa

    from t2spo_ray.method.estimator.base import Arrays, BaseMemory


class MemoryActor(Actor):
    """The owner of a round's episodes, of the estimator's `Memory` and of the episode files."""

    _held: dict[str, dict[int, Episode]]
    """The episodes that have arrived, by phase and by place in the batch."""
    _encoded: int
    _scored: "tuple[list[Episode], Estimates, pa.Table]"
    """The last training batch, until its advantages come."""
    _before: "tuple[int, Arrays | None]" = 0, None
    """The round that was last scored, and the history before it."""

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
        encoder = self._memory and self._memory.encoder
        while encoder and held.keys() >= {*(places := range(self._encoded, self._encoded + size))}:
            if texts := [text for at in places for step in held[at].steps for text in step.state]:
                encoder.encode(texts)
            self._encoded += size

    def score(self, round: int) -> tuple[tuple[list[Episode], Estimates], tuple[Metrics, Rows]]:
        """Score and store the training batch. Returns it with its estimates; and its metrics, with episodes to show."""
        (episodes, set_aside), self._encoded = self._take("train"), 0
        self._before = round, self._memory.mark() if self._memory else None
        scores = self._memory.score(episodes) if self._memory else Estimates.none(episodes)
        self._scored = episodes, scores, self._store("train", round, episodes, scores)
        metrics = outcome_metrics("train", episodes) | set_aside | credit_metrics(scores)
        if self._config.algorithm.feedback == "success" and not metrics["train/success"]:
            metrics["train/score_ignored"] = float(any(episode.score for episode in episodes))
        if self._memory:
            metrics |= {f"estimator/{key}": value for key, value in self._memory.report.items()}
        return (episodes, scores), (metrics, sample_rows(episodes, scores, self._config.wandb.episodes))

    def record_advantages(self, round: int, advantages: Advantages) -> tuple[Metrics, Rows]:
        """Store the scored batch again, with its advantages. Returns its credit's metrics, and episodes to show."""
        from t2spo_ray.runs.episode_file import encode_steps

        episodes, scores, steps = vars(self).pop("_scored")
        if advantages.credit is not None:
            note = np.where(advantages.credit == 0, "tied", "")
            scores = replace(scores, credit=advantages.credit, mask=advantages.credit != 0, note=note)
        self._run.store.write(self._run.episodes("train", round), encode_steps(steps, scores, advantages.per_step))
        return credit_metrics(scores), sample_rows(episodes, scores, self._config.wandb.episodes)

    def prepare_snapshot(self) -> None:
        """Build the next snapshot, while the learner works."""
        if self._memory:
            self._memory.snapshot()

    def record_evaluation(self, round: int) -> Metrics:
        """Store an evaluation's episodes, and return their metrics. They never reach the estimator."""
        episodes, set_aside = self._take("eval")
        self._store("eval", round, episodes, Estimates.none(episodes))
        return outcome_metrics("eval", episodes) | set_aside

    def undo_after(self, round: int) -> None:
        """Take the next round's batch out of the history, if it has been scored."""
        scored, mark = self._before
        if self._memory and mark and scored > round:
            self._memory.go_back(mark)

    def save(self, checkpoint: str) -> None:
        """Write the history into a checkpoint's draft."""
        if self._memory:
            with self._run.store.writing(f"{checkpoint}/memory") as folder:
                self._memory.save(folder)

    @cached_property
    def _memory(self) -> "BaseMemory | None":
        if not self._job.needs.estimator:
            return None
        config = self._job.inputs.localize(self._config, "estimator.encoder", "estimator.checkpoint", "algorithm.name")
        return load_memory(config, load_algorithm(config.algorithm), self._device)

    def _take(self, phase: str) -> tuple[list[Episode], Metrics]:
        """The batch's episodes that could be played, and the count of the others."""
        from actors.rollout.limits import require_few_faults

        held, self._held[phase] = self._held[phase], {}
        played = require_few_faults([held[place] for place in sorted(held)], self._config)
        return played, {f"{phase}/set_aside": len(held) - len(played)}

    def _store(self, phase: str, round: int, episodes: list[Episode], scores: Estimates) -> "pa.Table":
        from t2spo_ray.runs.episode_file import encode_steps, step_table

        self._run.store.write(self._run.episodes(phase, round), encode_steps(steps := step_table(episodes), scores))
        return steps
