"""The memory actor."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import pyarrow as pa

from actors.rollout.limits import require_few_errors, require_few_faults
from actors.rollout.rewards import Feedback
from actors.rollout.watching import is_the_users, relative
from actors.workers.base import Actor
from actors.workers.overlap import first_prompts, without_overlap
from t2spo_ray.method.memory import Memory
from t2spo_ray.method.outcome import outcome_advantage
from t2spo_ray.modeling.hub import sha256
from t2spo_ray.monitoring.episode_table import sample_episodes
from t2spo_ray.monitoring.metrics import are_wins_unrewarded, credit_metrics, outcome_metrics, ties
from t2spo_ray.runs.episode_file import encode_steps, step_table
from t2spo_ray.runs.folder import ENVIRONMENTS
from t2spo_ray.runs.schedule import solved_groups
from t2spo_ray.types import Episode, Metrics, Readings, ScoredBatch

OUTCOMES = ("train/score", "train/success", "train/info_", "train/tied_groups")


@dataclass(frozen=True)
class RoundSummary:
    """What the driver gets of a scored round, whose episodes it never holds."""

    metrics: Metrics
    sample: pa.Table
    """The episode file's rows for the few episodes that wandb shows."""
    solved: list[int]
    """The groups in which every episode was a success."""


@dataclass(frozen=True)
class Ties:
    """What the driver needs to replace the groups of a round whose returns are all equal."""

    groups: list[int]
    solved: list[int]
    metrics: Metrics
    """The round's scores, successes and ties, which say less about the policy once those groups are replaced."""


class MemoryActor(Actor):
    """The host of the algorithm and its history. It also writes the episode files."""

    _memory: Memory
    _before: tuple[int, Callable[[], None]] | None = None
    """The round that was last scored, and a function that undoes that."""

    def restore(self, checkpoint: str | None) -> None:
        """Build the algorithm anew, with the history of a checkpoint or of the run's start."""
        self._memory = Memory(self._config, self._device)
        self._before = None
        self._members = self._config.env.members()
        known = self._run.environments(checkpoint) if checkpoint else {}
        self._feedback = Feedback(**known.get("feedback", {}))
        self._held_out: dict[str, str] = known.get("held_out", {})
        self._files: dict[Path, str] = {Path(file).absolute(): "" for file in known.get("files", ())}
        """The files that episodes have read, each with its hash once a checkpoint has needed that."""
        estimator = self._memory.estimator
        if checkpoint:
            with self._run.store.reading(f"{checkpoint}/memory") as folder:
                self._memory.restore(folder)
        elif estimator and self._job.seed_episodes:
            estimator.seed([*self._job.seed_episodes])

    def copy(self, episodes: list[Episode]) -> tuple[list[Episode], None]:
        """The episodes, which Ray then keeps on this node and not only on their worker's; and a `None` to wait on."""
        return episodes, None

    def join(self, earlier: list[Episode] | None, *parts: list[Episode]) -> tuple[list[Episode], None]:
        """The parts of a rollout as one list, in which they replace those groups of any `earlier` episodes; and a
        `None` to wait on. Too many faults among them stop the run.
        """
        new = [episode for part in parts for episode in part]
        groups = {episode.assignment.group for episode in new}
        kept = [episode for episode in earlier or () if episode.assignment.group not in groups]
        episodes = kept + new
        require_few_faults(episodes, self._config)
        self._files = {Path(file): "" for episode in episodes for file in episode.files} | self._files
        if episodes[0].assignment.held_out:
            self._held_out = first_prompts(episodes, self._members)
        else:
            episodes = without_overlap(episodes, self._held_out, self._members)
        episodes = kept + self._feedback.completed(episodes[len(kept) :], self._members)
        return sorted(episodes, key=lambda episode: episode.assignment.group), None

    def ties(self, episodes: list[Episode]) -> Ties:
        """The groups that tie."""
        metrics = outcome_metrics("train", episodes, self._config.algorithm)
        outcomes = {key: metrics[key] for key in metrics if key.startswith(OUTCOMES)}
        tied = [group for group, is_tied in ties(episodes, self._config.algorithm).items() if is_tied]
        return Ties(tied, solved_groups(episodes), outcomes)

    def example(self, episodes: list[Episode]) -> Episode:
        """The first episode that could be played."""
        return next(episode for episode in episodes if episode.steps)

    def credit(self, round: int, episodes: list[Episode], readings: Readings) -> tuple[ScoredBatch, RoundSummary]:
        """Score and store a round's episodes. Returns the batch to train on, and its summary."""
        played = [episode for episode in episodes if not episode.fault]
        require_few_errors(played, self._config)
        self._before = round, self._memory.rollback_point()
        advantages, estimates, metrics = self._memory.credit(played, readings)
        steps = step_table(episodes, estimates, advantages)
        self._run.store.write(self._run.episodes("train", round), encode_steps(steps))
        metrics |= outcome_metrics("train", episodes, self._config.algorithm) | credit_metrics(estimates)
        metrics["policy/outcome_mean_abs"] = float(abs(outcome_advantage(played, self._config.algorithm)).mean())
        if self._config.algorithm.feedback == "success" and not any(episode.success for episode in played):
            metrics["train/score_ignored"] = float(any(episode.score for episode in played))
        if self._config.algorithm.feedback == "score" and are_wins_unrewarded(played):
            metrics["train/wins_unrewarded"] = 1
        summary = RoundSummary(metrics, sample_episodes(steps, self._config.wandb.episodes), solved_groups(episodes))
        return ScoredBatch(played, readings, advantages), summary

    def prepare_snapshot(self) -> None:
        """Build the next snapshot, while the learner works."""
        if self._memory.estimator:
            self._memory.estimator.snapshot()

    def record_evaluation(self, round: int, episodes: list[Episode]) -> Metrics:
        """Store an evaluation's episodes, and return their metrics. They never reach the estimator."""
        self._run.store.write(self._run.episodes("eval", round), encode_steps(step_table(episodes)))
        return outcome_metrics("eval", episodes, self._config.algorithm)

    def undo_after(self, round: int) -> None:
        """Take back what the algorithm learned from the next round, if that has been scored."""
        if self._before and self._before[0] > round:
            self._before[1]()

    def save(self, checkpoint: str) -> None:
        """Write the algorithm's state and its estimator's into a checkpoint's draft."""
        with self._run.store.writing(f"{checkpoint}/memory") as folder:
            self._memory.save(folder)
            known = {"feedback": asdict(self._feedback), "held_out": self._held_out, "files": self._file_hashes()}
            (folder / ENVIRONMENTS).write_text(json.dumps(known))

    def _file_hashes(self) -> dict[str, str]:
        """The SHA-256 of the user's data files that episodes have read. One that changed during the job is scratch."""
        self._files = {
            file: known or sha256(file)
            for file, known in self._files.items()
            if is_the_users(file) and file.stat().st_mtime <= self._job.began
        }
        return {relative(file): known for file, known in sorted(self._files.items())}
