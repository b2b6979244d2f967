"""The memory actor."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from actors.rollout.limits import require_few_errors, require_few_faults
from actors.workers.base import Actor
from t2spo_ray.method.memory import Memory
from t2spo_ray.method.outcome import outcome_advantage
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.monitoring.episode_table import sample_groups
from t2spo_ray.monitoring.metrics import credit_metrics, outcome_metrics
from t2spo_ray.runs.episode_file import encode_steps, step_table
from t2spo_ray.runs.schedule import solved_groups
from t2spo_ray.types import Episode, Metrics, Readings, ScoredBatch, steps_of


@dataclass(frozen=True)
class RoundSummary:
    """What the driver gets of a scored round, whose episodes it never holds."""

    metrics: Metrics
    sample: pa.Table
    """The episode file's rows for the few groups that wandb shows."""
    solved: list[int]
    """The groups in which every episode was a success."""


class MemoryActor(Actor):
    """The host of the algorithm and its history. It also writes the episode files."""

    _memory: Memory
    _before: tuple[int, Callable[[], None]] | None = None
    """The round that was last scored, and a function that undoes that."""

    def restore(self, checkpoint: str | None) -> None:
        """Build the algorithm anew, with the history of a checkpoint or of the run's start."""
        self._memory = Memory(self._config, self._device)
        self._before = None
        estimator = self._memory.estimator
        if checkpoint:
            with self._run.store.reading(f"{checkpoint}/memory") as folder:
                self._memory.restore(folder)
        elif estimator and self._job.seed_episodes:
            estimator.seed([*self._job.seed_episodes])

    def copy(self, episodes: list[Episode]) -> tuple[list[Episode], None]:
        """The episodes, which Ray then keeps on this node and not only on their worker's; and a `None` to wait on."""
        return episodes, None

    def join(self, *parts: list[Episode]) -> tuple[list[Episode], None]:
        """The parts of a rollout as one list; and a `None` to wait on. Too many faults among them stop the run."""
        episodes = [episode for part in parts for episode in part]
        require_few_faults(episodes, self._config)
        return episodes, None

    def credit(self, round: int, episodes: list[Episode], readings: Readings) -> tuple[ScoredBatch, RoundSummary]:
        """Score and store a round's episodes. Returns the batch to train on, and its summary."""
        played = [episode for episode in episodes if not episode.fault]
        require_few_errors(played)
        self._before = round, self._memory.rollback_point()
        advantages, estimates, metrics = self._memory.credit(played, readings)
        texts = (
            None
            if advantages.per_token is None
            else [self._chat.token_texts(step.reply.ids) for step in steps_of(played)]
        )
        steps = step_table(episodes, estimates, advantages, texts)
        self._run.store.write(self._run.episodes("train", round), encode_steps(steps))
        metrics |= outcome_metrics("train", episodes) | credit_metrics(estimates)
        metrics["policy/outcome_mean_abs"] = float(abs(outcome_advantage(played, self._config.algorithm)).mean())
        if self._config.algorithm.feedback == "success" and not metrics["train/success"]:
            metrics["train/score_ignored"] = float(any(episode.score for episode in played))
        summary = RoundSummary(metrics, sample_groups(steps, self._config.wandb.episodes), solved_groups(episodes))
        return ScoredBatch(played, readings, advantages), summary

    @cached_property
    def _chat(self) -> Chat:
        with self._policy() as folder:
            return Chat.load(folder, self._config)

    def prepare_snapshot(self) -> None:
        """Build the next snapshot, while the learner works."""
        if self._memory.estimator:
            self._memory.estimator.snapshot()

    def record_evaluation(self, round: int, episodes: list[Episode]) -> Metrics:
        """Store an evaluation's episodes, and return their metrics. They never reach the estimator."""
        self._run.store.write(self._run.episodes("eval", round), encode_steps(step_table(episodes)))
        return outcome_metrics("eval", episodes)

    def undo_after(self, round: int) -> None:
        """Take back what the algorithm learned from the next round, if that has been scored."""
        if self._before and self._before[0] > round:
            self._before[1]()

    def save(self, checkpoint: str) -> None:
        """Write the algorithm's state and its estimator's into a checkpoint's draft."""
        with self._run.store.writing(f"{checkpoint}/memory") as folder:
            self._memory.save(folder)
