"""The pool of rollout workers. It starts and stops them, and replaces those that die or hang."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from actors.workers import RolloutActor
from actors.workers.faults import root_cause, summarize
from actors.workers.handles import Handle, Ref, remote
from t2spo_ray.config import RolloutConfig
from t2spo_ray.errors import T2spoError

TICK_SECONDS = 0.25
BACKOFF_SECONDS = 60
UNPLACED_SECONDS = 60
"""How often the job reports that it is still waiting for workers."""


@dataclass(eq=False)
class Worker:
    """The driver's record of one rollout actor."""

    actor: Handle[RolloutActor]
    pulse: Ref[int]
    """The pending heartbeat, which returns its count of finished steps. The first answer shows that it has a node."""
    capacity: int
    """How many episodes it is given at once."""
    starting: Ref[None] | None = None
    ready: bool = False
    gone: str | None = None
    """Why it left the pool."""
    dismissed: bool = False
    """It left because it was asked to."""
    load: int = 0
    """Episodes that it has been given and not finished."""
    slow: bool = False
    """Another worker overtook it on its last chunk."""
    update_number: int = 0
    """The number of the last `WeightUpdate` that was pushed to it."""
    steps: int = 0
    stalled: float = 0.0
    """Seconds at work since its last finished step."""


@dataclass(eq=False)
class WorkerPool:
    """An elastic set of rollout workers.

    Nothing happens in the background: the pool is maintained in `wait`, which the driver calls whenever it waits.
    """

    config: RolloutConfig
    spawn: Callable[[int], Handle[RolloutActor]]
    """Makes an actor, given the number of its peers."""
    asked_for: Callable[[], int | None]
    """The size that `t2spo scale` asked for, if it did."""
    say: Callable[[str], None]
    workers: list[Worker] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.least, self.most = self.config.worker_range
        self.may_spawn = False
        """Off while the learner or the memory needs room that a new worker could take."""
        self._maintained_at = time.monotonic()
        self._spawn_after = 0.0
        self._failed_starts = 0
        self._ever_ready = False
        self._placed_at = time.monotonic()

    @property
    def ready(self) -> list[Worker]:
        """The workers that have loaded their engine."""
        return [worker for worker in self.workers if worker.ready]

    @property
    def may_grow(self) -> bool:
        """Whether it starts missing workers now. It backs off after many have failed to start."""
        return self.may_spawn and time.monotonic() >= self._spawn_after

    def wait(self, references: Sequence[Ref[Any]] = ()) -> set[Ref[Any]]:
        """Maintain the pool, and wait up to `TICK_SECONDS`. Returns the references that are done, unfetched."""
        self._maintain()
        if not references:
            time.sleep(TICK_SECONDS)
        elif ray.wait([*references], timeout=TICK_SECONDS, fetch_local=False)[0]:
            return {*ray.wait([*references], num_returns=len(references), timeout=0, fetch_local=False)[0]}
        return set()

    def drop(self, worker: Worker, why: str, *, dismissed: bool = False) -> None:
        """Kill a worker and forget it. `why` completes the sentence "a rollout worker ..."."""
        if worker.gone:
            return
        ray.kill(worker.actor)
        self.workers.remove(worker)
        worker.gone = why
        worker.dismissed = dismissed
        if worker.starting:
            self.say(f"a rollout worker {why}; {len(self.ready)} at work")

    def hold_starts(self) -> None:
        """Start no worker until `may_spawn` is set again, and drop those that are still loading."""
        self.may_spawn = False
        for worker in [worker for worker in self.workers if not worker.ready]:
            self.drop(worker, "will start again after the learner's turn", dismissed=True)

    def make_room(self) -> None:
        """Drop one worker above the minimum, so that the learner or the memory can have its place."""
        if len(self.workers) > self.least:
            self.drop(self._most_expendable(), "made room for the learner or the memory", dismissed=True)

    def ask(self, workers: list[Worker], method: str, *arguments: object) -> dict[Worker, Any]:
        """Each worker's result of a method. One that fails, or takes over `rollout.hang_seconds`, is dropped."""
        calls = {worker: getattr(worker.actor, method).remote(*arguments) for worker in workers}
        ray.wait([*calls.values()], num_returns=len(calls), timeout=self.config.hang_seconds)
        results = {}
        for worker, call in calls.items():
            try:
                results[worker] = ray.get(call, timeout=0)
            except RayError as error:
                self.drop(worker, f"failed to {method}: {summarize(error)}")
        return results

    def _maintain(self) -> None:
        now = time.monotonic()
        elapsed = now - self._maintained_at
        if elapsed < TICK_SECONDS:
            return
        self._maintained_at = now
        for worker in [*self.workers]:
            try:
                self._check(worker, elapsed)
            except RayError as error:
                self._lose(worker, f"died: {summarize(error)}", error)
        asked = self.asked_for()
        if asked and asked != self.most:
            least, most = self.config.worker_range
            self.least = min(least, asked) if least < most else asked
            self.most = asked
            self.say(f"scaling to {asked} rollout workers")
        for worker in [worker for worker in self.workers if not (self.may_spawn or worker.starting)]:
            self.drop(worker, "had no node", dismissed=True)
        while len(self.workers) > self.most:
            self.drop(self._most_expendable(), "left", dismissed=True)
        while self.may_grow and len(self.workers) < self.most:
            actor = self.spawn(self.most)
            self.workers.append(Worker(actor, remote(actor, RolloutActor.pulse)(), self.config.concurrency))
        self._report_unplaced(now)

    def _report_unplaced(self, now: float) -> None:
        placed = sum(bool(worker.starting) for worker in self.workers)
        if placed >= self.least or not self.may_spawn:
            self._placed_at = now
        elif now - self._placed_at > UNPLACED_SECONDS:
            self._placed_at = now
            self.say(
                f"waiting for room: {placed} of {self.least} rollout workers have a node, "
                f"and each asks for {self.config.demand}. `ray status` shows what is free"
            )

    def _check(self, worker: Worker, elapsed: float) -> None:
        loading = worker.starting and not worker.ready
        worker.stalled += elapsed if worker.load or loading else 0
        if is_done(worker.pulse):
            steps = ray.get(worker.pulse)
            if steps != worker.steps:
                worker.steps = steps
                worker.stalled = 0.0
            worker.starting = worker.starting or remote(worker.actor, RolloutActor.start)()
            worker.pulse = remote(worker.actor, RolloutActor.pulse)()
        if loading and is_done(worker.starting):
            ray.get(worker.starting)
            worker.ready = self._ever_ready = True
            worker.stalled = 0.0
            self._failed_starts = 0
            self.say(f"a rollout worker joined; {len(self.ready)} at work")
        key = "hang_seconds" if worker.ready else "start_seconds"
        limit = getattr(self.config, key)
        if worker.stalled > limit:
            self._lose(worker, f"hung for over rollout.{key}={limit:g}")

    def _lose(self, worker: Worker, why: str, error: RayError | None = None) -> None:
        self.drop(worker, why)
        if worker.ready:
            return
        if isinstance(error, RayTaskError) and not self._ever_ready:
            raise root_cause(error) if isinstance(root_cause(error), T2spoError) else error
        self._failed_starts += 1
        if self._failed_starts > self.config.retries * self.most:
            if not self.ready:
                raise T2spoError(f"{self._failed_starts} rollout workers in a row failed to start. The last {why}")
            self._spawn_after = time.monotonic() + BACKOFF_SECONDS

    def _most_expendable(self) -> Worker:
        return min(self.workers, key=lambda each: (bool(each.starting), each.ready, not each.slow, each.load))


def is_done(reference: Ref[Any] | None) -> bool:
    """Whether a call has its result or its error."""
    return bool(ray.wait([reference], timeout=0, fetch_local=False)[0])
