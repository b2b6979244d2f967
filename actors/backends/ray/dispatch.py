"""Gets each episode played and delivered exactly once, by whichever workers there are."""

import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import groupby
from statistics import median
from typing import Any

import ray
from ray.exceptions import ObjectLostError, RayError

from actors.backends.protocol import StateLost
from actors.backends.ray.pool import Worker, WorkerPool
from actors.workers.faults import is_loss, root_cause, summarize
from actors.workers.handles import Ref
from t2spo_ray.errors import T2spoError
from t2spo_ray.types import Assignment, Episode

MIN_OVERDUE_SECONDS = 1.0
OVERDUE = 2.0
"""A chunk that has taken this many times the median is also given to an idle worker. The first to finish counts."""
DEATHS_BEFORE_ISOLATION = 2
"""After this many workers died with a chunk among their work, its tasks are played one at a time, and alone."""

Call = tuple[Ref[list[Episode]], Ref[None]]
"""A call's two results: its episodes, and a `None` that the driver fetches to see errors without copying episodes."""


@dataclass(eq=False)
class Rollout:
    """The progress of one round's assignments, or of one evaluation's."""

    missing: int
    """How many episodes are yet to be delivered."""
    delivered: dict[int, Ref[list[Episode]]] = field(default_factory=dict)
    """The chunks' episodes, by the place of their first assignment."""
    error: BaseException | None = None
    """The error that ended it. That is raised only when the rollout is needed, so that earlier rounds can finish."""

    def is_done(self) -> bool:
        """Whether every episode is delivered. A rollout that failed raises its error."""
        if self.error:
            raise self.error
        return not self.missing

    def parts(self) -> list[Ref[list[Episode]]]:
        """The episodes, in the order of their assignments."""
        return [self.delivered[start] for start in sorted(self.delivered)]


@dataclass(eq=False)
class Chunk:
    """Consecutive assignments. A group stays together, for its judge and for one engine's prefix cache."""

    rollout: Rollout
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
    began: float


class Dispatcher:
    """The scheduler of rollouts over a pool of workers. It acts in `advance`, which the driver calls as it waits.

    `play` starts a chunk on a worker. `deliver` copies its episodes off that worker's node; only then is it done.
    """

    def __init__(
        self,
        pool: WorkerPool,
        play: Callable[[Worker, list[Assignment]], Call],
        deliver: Callable[[Ref[list[Episode]]], Call],
    ) -> None:
        self._pool = pool
        self._play = play
        self._deliver = deliver
        self._waiting: list[Chunk] = []
        self._attempts: list[Attempt] = []
        self._deliveries: dict[Ref[None], tuple[Chunk, Ref[list[Episode]]]] = {}
        self._seconds: deque[float] = deque(maxlen=256)
        self._overtaken: set[Worker] = set()
        self.keeps_hanging = False
        """A chunk keeps hanging its workers. Only a process for each episode can show which reply does it."""

    def submit(self, assignments: list[Assignment]) -> Rollout:
        """Queue assignments. An evaluation goes first, since the trainer is waiting for it."""
        config = self._pool.config
        rollout = Rollout(len(assignments))
        # A lone on-policy worker gets all at once: its batches, and so its rounding, then never depend on timing.
        size = len(assignments)
        if self._pool.most > 1 or config.staleness:
            members = 1 + max(assignment.member for assignment in assignments)
            size = members * max(1, config.group_size // members)  # whole groups, also of an evaluation
        chunks = [Chunk(rollout, at, assignments[at : at + size]) for at in range(0, len(assignments), size)]
        self._waiting = chunks + self._waiting if assignments[0].held_out else self._waiting + chunks
        self._overtaken.clear()
        return rollout

    def advance(self, workers: list[Worker], calls: Collection[Ref[Any]] = ()) -> set[Ref[Any]]:
        """Give work to these workers, and wait briefly for results. Returns those of `calls` that are done."""
        self._assign(workers)
        done = self._pool.wait([*(attempt.receipt for attempt in self._attempts), *self._deliveries, *calls])
        for attempt in [*self._attempts]:
            if attempt in self._attempts and (attempt.worker.gone or attempt.receipt in done):
                try:
                    self._finish(attempt)
                except T2spoError as error:
                    attempt.chunk.rollout.error = error
        for receipt in done & self._deliveries.keys():
            self._confirm(receipt)
        return done.intersection(calls)

    def clear(self) -> None:
        """Give up all rollouts."""
        for attempt in [*self._attempts]:
            self._cancel(attempt)
        self._waiting.clear()
        self._deliveries.clear()

    def _assign(self, workers: list[Worker]) -> None:
        while self._waiting and (worker := self._worker_for(self._waiting[0], workers)):
            self._begin(self._waiting.pop(0), worker)
        spare = [worker for worker in workers if not (worker.load or worker.slow)]
        if self._waiting or not (spare and self._seconds):
            return
        overdue = time.monotonic() - max(OVERDUE * median(self._seconds), MIN_OVERDUE_SECONDS)
        for attempt in [*self._attempts]:
            is_late = attempt.worker.slow or attempt.began < overdue
            if is_late and len(self._attempts_at(attempt.chunk)) == 1:
                worker = self._worker_for(attempt.chunk, spare)
                if worker:
                    self._begin(attempt.chunk, worker)

    def _worker_for(self, chunk: Chunk, workers: list[Worker]) -> Worker | None:
        barred = {attempt.worker for attempt in self._attempts if attempt.chunk.suspect or chunk.suspect}
        fitting = [each for each in workers if not each.load or each.load + len(chunk.assignments) <= each.capacity]
        return min((each for each in fitting if each not in barred), key=lambda w: (w.load, w.slow), default=None)

    def _begin(self, chunk: Chunk, worker: Worker) -> None:
        worker.load += len(chunk.assignments)
        self._attempts.append(Attempt(chunk, worker, *self._play(worker, chunk.assignments), time.monotonic()))

    def _finish(self, attempt: Attempt) -> None:
        chunk = attempt.chunk
        worker = attempt.worker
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
        episodes, receipt = self._deliver(attempt.episodes)
        self._deliveries[receipt] = chunk, episodes
        worker.slow = False
        worker.capacity = min(worker.capacity + len(chunk.assignments), self._pool.config.concurrency)
        for rival in self._attempts_at(chunk):
            if rival.began < attempt.began and rival.worker not in self._overtaken:
                self._overtaken.add(rival.worker)
                rival.worker.slow = True
                rival.worker.capacity = min(rival.worker.capacity, rival.worker.load) // 2
            self._cancel(rival)

    def _requeue(self, chunk: Chunk, worker: Worker) -> None:
        chunk.deaths += not worker.dismissed
        self.keeps_hanging |= chunk.suspect and worker.stalled > self._pool.config.hang_seconds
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
            self._waiting.append(Chunk(chunk.rollout, places[0], [*assignments], chunk.deaths))

    def _confirm(self, receipt: Ref[None]) -> None:
        chunk, episodes = self._deliveries.pop(receipt)
        try:
            ray.get(receipt)
        except RayError as error:
            if isinstance(root_cause(error), ObjectLostError):  # the episodes were lost with the worker's node
                self._waiting.append(chunk)
            elif is_loss(error):
                raise StateLost(f"the memory died: {summarize(error)}") from error
            else:
                raise
        else:
            chunk.rollout.delivered[chunk.start] = episodes
            chunk.rollout.missing -= len(chunk.assignments)

    def _attempts_at(self, chunk: Chunk) -> list[Attempt]:
        return [attempt for attempt in self._attempts if attempt.chunk is chunk]

    def _cancel(self, attempt: Attempt) -> None:
        ray.cancel(attempt.receipt)
        self._end(attempt)

    def _end(self, attempt: Attempt) -> None:
        self._attempts.remove(attempt)
        attempt.worker.load -= len(attempt.chunk.assignments)
