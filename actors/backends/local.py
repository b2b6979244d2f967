"""The backend for `run.ray=false`."""

import asyncio
from collections.abc import AsyncIterator

from actors.backends.stopping import StopSignal
from actors.backends.watchdog import watched
from actors.workers import Job, LearnerActor, MemoryActor, RolloutActor, WeightUpdate
from t2spo_ray.monitoring.episode_table import Rows
from t2spo_ray.types import Assignment, Episode, Estimates, Metrics


class LocalBackend:
    """A `Backend` in this process, with one engine and one rank. The actors are plain objects here."""

    workers = 1

    def __init__(self, job: Job, stop: StopSignal) -> None:
        config, threads = job.config, job.config.learner.threads  # one process has one number of threads
        self._worker = RolloutActor(job, config.rollout, threads)
        self._memory = MemoryActor(job, config.estimator, threads)
        self._learner = LearnerActor(job, config.learner, threads)
        self._stop, self._version, self._events = stop, 0, asyncio.Runner()
        self._run, self._sleeps = job.run, job.config.run.shared_gpu
        self._hang_seconds = config.rollout.hang_seconds

    def restore(self, round: int) -> None:
        checkpoint = self._run.checkpoint(round) if round else None
        self._events.run(self._worker.start())
        self._memory.restore(checkpoint)
        self._learner.restore(checkpoint, round)
        if round:
            self.broadcast(round)

    def collect(self, assignments: list[Assignment]) -> None:
        self._stop.raise_if_requested()
        playing = self._worker.play(assignments, WeightUpdate(version=self._version))
        try:
            episodes, _ = self._events.run(watched(playing, self._worker.env_calls(), self._stop, self._hang_seconds))
        except asyncio.CancelledError:
            self._stop.raise_if_requested()
            raise
        self._memory.add_episodes(0, episodes)

    def score(self, round: int) -> tuple[tuple[list[Episode], Estimates], tuple[Metrics, Rows]]:
        if self._sleeps:
            self._events.run(self._worker.sleep())
        return self._memory.score(round)

    def record_evaluation(self, round: int) -> Metrics:
        return self._memory.record_evaluation(round)

    def update(self, batch: tuple[list[Episode], Estimates], prefetch: list[Assignment] | None = None) -> Metrics:
        return self._learner.update(batch)

    def record_advantages(self, round: int) -> tuple[Metrics, Rows]:
        return self._memory.record_advantages(round, self._learner.advantages())

    def broadcast(self, version: int) -> None:
        async def buckets() -> AsyncIterator[bytes]:
            for bucket in self._learner.buckets():
                yield bucket

        self._events.run(self._worker.load(buckets()))
        self._version = version

    def undo_after(self, round: int) -> bool:
        self._memory.undo_after(round)
        return self._learner.is_at(round)

    def save(self, into: str) -> None:
        self._memory.save(into)
        self._learner.save(into)

    def close(self) -> None:
        with self._events:
            self._events.run(self._worker.close())
