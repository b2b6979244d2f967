"""Gets each episode of a batch played and delivered exactly once, by whichever workers there are."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from statistics import median

import ray
from ray.exceptions import ObjectLostError, RayError

from actors.backends.protocol import StateLost
from actors.backends.ray.pool import Worker, WorkerPool
from actors.workers.faults import is_loss, root_cause, summarize
from actors.workers.handles import Ref
from t2spo_ray.errors import T2spoError
from t2spo_ray.types import Assignment, Episode

OVERDUE, MIN_OVERDUE_SECONDS = 2.0, 1.0
"""A chunk that has taken this many times the median is also given to an idle worker. The first to finish counts."""
DEATHS_BEFORE_ISOLATION = 2
"""After this many workers died with a chunk among their work, its tasks are played one at a time, and alone."""


@dataclass(eq=False)
class Chunk:
    """Consecutive assignments. A group stays together, so that its episodes meet one engine's prefix cache."""

    start: int
    assignments: list[Assignment]
    deaths: int = 0

    @property
    def suspect(self) -> bool:
        return self.deaths >= DEATHS_BEFORE_ISOLATION


@dataclass(eq=False)
class Attempt:
    """One worker's try at a chunk."""

    chunk: Chunk
    worker: Worker
    episodes: Ref[list[Episode]]
    receipt: Ref[None]
    """Small, so that the driver can learn of an error without fetching episodes."""
    began: float


class Dispatcher:
    """The scheduler of one batch over a pool of workers.

    `play` starts a chunk on a worker. `deliver` moves its episodes off that worker's node; only then is it done.
    """

    def __init__(
        self,
        pool: WorkerPool,
        play: Callable[[Worker, list[Assignment]], tuple[Ref[list[Episode]], Ref[None]]],
        deliver: Callable[[int, Ref[list[Episode]]], Ref[None]],
    ) -> None:
        self._pool, self._play, self._deliver = pool, play, deliver
        self._waiting: list[Chunk] = []
        self._attempts: list[Attempt] = []
        self._deliveries: dict[Ref[None], Chunk] = {}
        self._seconds: list[float] = []
        self._overtaken: set[Worker] = set()

    def run(self, assignments: list[Assignment], available: Callable[[], list[Worker]]) -> None:
        """Return once every assignment is delivered. `available` gives the workers that may be used just now."""
        # A lone worker gets all at once: its batches, and so its rounding, then never depend on timing.
        size = self._pool.config.group_size if self._pool.most > 1 else len(assignments)
        self._waiting = [Chunk(at, assignments[at : at + size]) for at in range(0, len(assignments), size)]
        try:
            while self._waiting or self._attempts or self._deliveries:
                self._assign(available())
                done = self._pool.wait([*(attempt.receipt for attempt in self._attempts), *self._deliveries])
                for attempt in [*self._attempts]:
                    if attempt in self._attempts and (attempt.worker.gone or attempt.receipt in done):
                        self._finish(attempt)
                for delivery in done & self._deliveries.keys():
                    self._confirm(delivery)
        finally:
            for attempt in [*self._attempts]:
                self._cancel(attempt)

    def _assign(self, workers: list[Worker]) -> None:
        while self._waiting and (worker := self._worker_for(self._waiting[0], workers)):
            self._begin(self._waiting.pop(0), worker)
        if self._waiting or not self._seconds:
            return
        spare = [worker for worker in workers if not (worker.load or worker.slow)]
        overdue = time.monotonic() - max(OVERDUE * median(self._seconds), MIN_OVERDUE_SECONDS)
        for attempt in [*self._attempts] if spare else ():
            late = attempt.worker.slow or attempt.began < overdue
            if (
                late
                and len(self._attempts_at(attempt.chunk)) == 1
                and (worker := self._worker_for(attempt.chunk, spare))
            ):
                self._begin(attempt.chunk, worker)

    def _worker_for(self, chunk: Chunk, workers: list[Worker]) -> Worker | None:
        barred = {attempt.worker for attempt in self._attempts if attempt.chunk.suspect or chunk.suspect}
        fitting = [each for each in workers if not each.load or each.load + len(chunk.assignments) <= each.capacity]
        return min((each for each in fitting if each not in barred), key=lambda w: (w.load, w.slow), default=None)

    def _begin(self, chunk: Chunk, worker: Worker) -> None:
        worker.load += len(chunk.assignments)
        self._attempts.append(Attempt(chunk, worker, *self._play(worker, chunk.assignments), time.monotonic()))

    def _finish(self, attempt: Attempt) -> None:
        chunk, worker = attempt.chunk, attempt.worker
        self._end(attempt)
        if not worker.gone:
            try:
                ray.get(attempt.receipt)
            except RayError as error:
                if isinstance(root_cause(error), T2spoError):
                    raise root_cause(error) from None
                self._pool.drop(worker, f"died: {summarize(error)}")
                if isinstance(root_cause(error), ObjectLostError):
                    raise StateLost("the weights went with the learner") from error
        if worker.gone:
            self._requeue(chunk, worker)
            return
        self._seconds.append(time.monotonic() - attempt.began)
        self._deliveries[self._deliver(chunk.start, attempt.episodes)] = chunk
        worker.slow, worker.capacity = (
            False,
            min(worker.capacity + len(chunk.assignments), self._pool.config.concurrency),
        )
        for rival in self._attempts_at(chunk):
            if rival.began < attempt.began and rival.worker not in self._overtaken:
                self._overtaken.add(rival.worker)
                rival.worker.slow, rival.worker.capacity = True, min(rival.worker.capacity, rival.worker.load) // 2
            self._cancel(rival)

    def _requeue(self, chunk: Chunk, worker: Worker) -> None:
        chunk.deaths += not worker.dismissed
        if chunk.deaths > DEATHS_BEFORE_ISOLATION + self._pool.config.retries:
            raise T2spoError(
                f"{chunk.deaths} rollout workers were lost while playing {chunk.assignments[0].task}. "
                f"The last {worker.gone}\nRepair or remove that task"
            )
        if self._attempts_at(chunk):
            return
        if not chunk.suspect:
            self._waiting.append(chunk)
            return
        for _, alike in groupby(enumerate(chunk.assignments, chunk.start), key=lambda pair: pair[1].task):
            places, assignments = zip(*alike, strict=True)
            self._waiting.append(Chunk(places[0], [*assignments], chunk.deaths))

    def _confirm(self, delivery: Ref[None]) -> None:
        chunk = self._deliveries.pop(delivery)
        try:
            ray.get(delivery)
        except RayError as error:
            if isinstance(root_cause(error), ObjectLostError):  # with the worker's node
                self._waiting.append(chunk)
            elif is_loss(error):
                raise StateLost(f"the memory died: {summarize(error)}") from error
            else:
                raise

    def _attempts_at(self, chunk: Chunk) -> list[Attempt]:
        return [attempt for attempt in self._attempts if attempt.chunk is chunk]

    def _cancel(self, attempt: Attempt) -> None:
        ray.cancel(attempt.receipt)
        self._end(attempt)

    def _end(self, attempt: Attempt) -> None:
        self._attempts.remove(attempt)
        attempt.worker.load -= len(attempt.chunk.assignments)
