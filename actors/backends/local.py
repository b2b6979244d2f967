"""The backend for `run.ray=false`."""

import asyncio
from collections.abc import AsyncIterator

from actors.backends.stopping import StopSignal
from actors.backends.watchdog import watched
from actors.workers import Job, LearnerActor, MemoryActor, RolloutActor, WeightUpdate
from actors.workers.memory import RoundSummary, Ties
from t2spo_ray.types import Assignment, Episode, Metrics, Readings, ScoredBatch


class LocalBackend:
    """A `Backend` in this process, with one engine and one rank. The actors are plain objects here."""

    workers = 1

    def __init__(self, job: Job, stop: StopSignal) -> None:
        self._job = job
        self._stop = stop
        self._events = asyncio.Runner()
        threads = job.config.learner.threads  # one process has one number of threads
        self._worker = RolloutActor(job, job.config.rollout, threads)
        self._memory = MemoryActor(job, job.config.estimator, threads)
        self._learner = LearnerActor(job, job.config.learner, threads)

    def restore(self, round: int) -> None:
        checkpoint = self._job.run.checkpoint(round) if round else None
        self._events.run(self._worker.start())
        self._memory.restore(checkpoint)
        self._learner.restore(checkpoint, round)

    def start(self, assignments: list[Assignment]) -> list[Assignment]:
        return assignments

    def is_played(self, rollout: list[Assignment]) -> bool:
        return False

    def finish(self, rollout: list[Assignment], earlier: list[Episode] | None = None) -> list[Episode]:
        self._stop.raise_if_requested()
        assert self._worker.loop
        playing = self._worker.play(rollout, WeightUpdate())
        watching = watched(playing, self._worker.loop.calls, self._stop)
        try:
            episodes, _ = self._events.run(watching)
        except asyncio.CancelledError:
            self._stop.raise_if_requested()
            raise
        return self._memory.join(earlier, episodes)[0]

    def ties(self, episodes: list[Episode]) -> Ties:
        return self._memory.ties(episodes)

    def transcript(self, episodes: list[Episode]) -> str:
        return self._learner.transcript(self._memory.example(episodes))

    def read(self, episodes: list[Episode]) -> Readings:
        if self._job.config.run.shared_gpu:
            self._events.run(self._worker.sleep())
        return self._learner.read(episodes)[0]

    def credit(self, round: int, episodes: list[Episode], readings: Readings) -> tuple[ScoredBatch, RoundSummary]:
        return self._memory.credit(round, episodes, readings)

    def update(self, batch: ScoredBatch) -> Metrics:
        return self._learner.update(batch)

    def broadcast(self, version: int) -> None:
        async def buckets() -> AsyncIterator[bytes]:
            for bucket in self._learner.buckets():
                yield bucket

        self._events.run(self._worker.load(buckets(), version))

    def probe(self) -> None:
        self._learner.check_probe(self._events.run(self._worker.probe(WeightUpdate())))

    def tool_share(self) -> float:
        return self._events.run(self._worker.tool_share())

    def record_evaluation(self, round: int, episodes: list[Episode]) -> Metrics:
        return self._memory.record_evaluation(round, episodes)

    def undo_after(self, round: int) -> bool:
        self._memory.undo_after(round)
        return self._learner.is_at(round)

    def save(self, into: str) -> None:
        self._memory.save(into)
        self._learner.save(into)

    def close(self) -> None:
        with self._events:
            self._events.run(self._worker.close())
