"""The driver's side of the Ray actors."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from actors.backends.protocol import StateLost
from actors.backends.ray.cluster import spawn
from actors.backends.ray.dispatch import Dispatcher
from actors.backends.ray.early_reference import EarlyReference
from actors.backends.ray.pool import Worker, WorkerPool
from actors.backends.stopping import StopSignal
from actors.workers import Job, LearnerActor, MemoryActor, RolloutActor, WeightUpdate, required_actors
from actors.workers.base import Actor
from actors.workers.faults import is_loss, root_cause, summarize
from actors.workers.handles import Handle, R, Ref, by_reference, remote, remote_pair
from t2spo_ray.errors import T2spoError
from t2spo_ray.monitoring.episode_table import Rows
from t2spo_ray.types import Assignment, Episode, Estimates, Metrics

CLOSE_SECONDS = 10
PROBE_SECONDS = 5
ROOM_SECONDS = 30
"""How long the learner or the memory waits for a node before a worker gives up its place."""
PEER_SECONDS = 90
"""A rank sees its peer's death as an error of its own. Ray may take this long to confirm that a node is gone."""
SCALE_SECONDS = 1


class _CannotPrefetch(Exception):
    """The next round cannot be played during this update."""


class RayBackend:
    """A `Backend` of Ray actors. Episodes and weights go from actor to actor; the driver holds only references."""

    def __init__(self, job: Job, stop: StopSignal, say: Callable[[str], None]) -> None:
        self._job, self._config, self._stop, self._say = job, job.config, stop, say
        self._needs = {section: each for section, (_, each) in required_actors(job.config).items()}
        self._placement = self._one_gpu() if job.config.run.shared_gpu else {}
        self._learner_placement = self._placement or self._ranks_together()
        self._pool = WorkerPool(job.config.rollout, self._spawn_worker, self._workers_asked_for, say)
        self._memory_actor: Handle[MemoryActor] | None = None
        self._ranks: list[Handle[LearnerActor]] = []
        self._weights, self._next_look = WeightUpdate(), 0.0
        self._prefetched: list[Assignment] | None = None
        self._broken_pushes = 0

    @property
    def workers(self) -> int:
        return len(self._pool.ready)

    @property
    def _memory(self) -> Handle[MemoryActor]:
        assert self._memory_actor
        return self._memory_actor

    def restore(self, round: int) -> None:
        """Replace whichever of the memory and the learner is missing, and put all back to a checkpoint."""
        first, checkpoint = self._memory_actor is None, self._job.run.checkpoint(round) if round else None
        self._prefetched = None
        self._replace_the_dead()
        if self._config.run.shared_gpu and first:  # vLLM would count what the learner loads meanwhile as its own
            self._await_workers()
        restoring = [remote(rank, LearnerActor.restore)(checkpoint, round) for rank in self._ranks]
        self._get([*restoring, remote(self._memory, MemoryActor.restore)(checkpoint)], interruptible=True)
        if first:
            self._await_workers()
        if round or not first:  # new weights also wake an engine that sleeps
            self.broadcast(round)

    def collect(self, assignments: list[Assignment]) -> None:
        def available() -> list[Worker]:
            self._stop.raise_if_requested()
            self._push()
            if self._config.overlaps_reference:
                early.advance(self._pool.ready)
            return self._pool.ready

        self._stop.raise_if_requested()
        early = EarlyReference(self._ranks, self._weights.version, self._config.learner.minibatch, self._get)
        if assignments != self._prefetched:
            try:
                self._dispatch(assignments, available)
            finally:
                early.finish()

    def score(self, round: int) -> tuple[Ref[tuple[list[Episode], Estimates]], tuple[Metrics, Rows]]:
        if self._config.run.shared_gpu:
            self._pool.ask(self._pool.ready, "sleep", self._config.rollout.hang_seconds)
        batch, report = remote_pair(self._memory, MemoryActor.score)(round)
        if round < self._config.run.rounds:
            remote(self._memory, MemoryActor.prepare_snapshot)()  # an error in it comes again with the next batch
        return batch, self._get([report])[0]

    def record_evaluation(self, round: int) -> Metrics:
        return self._get([remote(self._memory, MemoryActor.record_evaluation)(round)])[0]

    def update(self, batch: Ref[tuple[list[Episode], Estimates]], prefetch: list[Assignment] | None = None) -> Metrics:
        def available() -> list[Worker]:
            # A busy learner cannot push weights to a new worker, and a request to stop must wait for it.
            stored = self._config.transfer == "objects"
            able = [worker for worker in self._pool.ready if stored or worker.update_number == self._weights.number]
            if self._stop.requested or not able:
                raise _CannotPrefetch
            return able

        updating, self._prefetched = (
            [remote(rank, LearnerActor.update)(by_reference(batch)) for rank in self._ranks],
            None,
        )
        if prefetch:
            with suppress(_CannotPrefetch, T2spoError):  # an error comes again in that round, once this one is whole
                self._dispatch(prefetch, available)
                self._prefetched = prefetch
        return self._get(updating)[0]

    def record_advantages(self, round: int) -> tuple[Metrics, Rows]:
        advantages = self._get([remote(self._ranks[0], LearnerActor.advantages)()])[0]
        return self._get([remote(self._memory, MemoryActor.record_advantages)(round, advantages)])[0]

    def broadcast(self, version: int) -> None:
        # From the object store, each worker loads the weights before its next episode, and none waits for another.
        stored = self._config.transfer == "objects"
        self._weights = WeightUpdate(self._weights.number + 1, version)  # which frees the old ones
        if stored:
            buckets = self._get([remote(rank, LearnerActor.publish)() for rank in self._ranks])[0]
            self._weights = WeightUpdate(self._weights.number, version, buckets)
        self._push()

    def undo_after(self, round: int) -> bool:
        if not _all_respond(self._ranks):  # one rank's error leaves the others waiting for it
            return False
        self._get([remote(self._memory, MemoryActor.undo_after)(round)])
        return all(self._get([remote(rank, LearnerActor.is_at)(round) for rank in self._ranks]))

    def save(self, into: str) -> None:
        self._get(
            [
                remote(self._memory, MemoryActor.save)(into),
                *(remote(rank, LearnerActor.save)(into) for rank in self._ranks),
            ]
        )

    def close(self) -> None:
        closing = [remote(worker.actor, RolloutActor.close)() for worker in self._pool.ready]
        ray.wait(closing, num_returns=len(closing), timeout=CLOSE_SECONDS)

    def _dispatch(self, assignments: list[Assignment], available: Callable[[], list[Worker]]) -> None:
        def play(worker: Worker, chunk: list[Assignment]) -> tuple[Ref[list[Episode]], Ref[None]]:
            return remote_pair(worker.actor, RolloutActor.play)(chunk, self._weights)

        def deliver(start: int, episodes: Ref[list[Episode]]) -> Ref[None]:
            return remote(self._memory, MemoryActor.add_episodes)(start, by_reference(episodes))

        Dispatcher(self._pool, play, deliver).run(assignments, available)

    def _push(self) -> None:
        """Send the weights over NCCL or CUDA IPC to the workers that are behind."""
        behind = [worker for worker in self._pool.ready if worker.update_number != self._weights.number]
        if self._config.transfer == "objects" or not behind:
            return
        seconds = self._config.rollout.hang_seconds
        if not (behind := self._pool.ask(behind, "pause", seconds)):
            return
        try:
            pushing = [remote(rank, LearnerActor.push)([worker.actor for worker in behind]) for rank in self._ranks]
            fault, learner_lives = ray.get(pushing, timeout=seconds)[0], True
        except RayError as error:
            fault, learner_lives = summarize(error), False
        self._broken_pushes = self._broken_pushes + 1 if fault else 0
        if fault:
            for worker in behind:  # they have half the weights, and may be stuck in the collective
                self._pool.drop(worker, f"was part of a broken weight transfer ({fault})")
            message = f"sending weights by rollout.transfer={self._config.transfer} failed: {fault}"
            if not learner_lives:
                self._kill_ranks()
                raise StateLost(message)
            if self._broken_pushes > self._config.run.recoveries:
                raise T2spoError(
                    f"{message}\nThat was {self._broken_pushes} times in a row. Try rollout.transfer=objects"
                )
            return
        for worker in self._pool.ask(behind, "resume", seconds):
            worker.update_number = self._weights.number

    def _replace_the_dead(self) -> None:
        job, size = self._job, self._config.learner.ranks
        if not _all_respond(self._ranks):
            self._kill_ranks()
        if self._memory_actor and not _all_respond([self._memory]):
            ray.kill(self._memory)
            self._memory_actor = None
        self._memory_actor = self._memory_actor or spawn(job, MemoryActor, self._needs["estimator"], **self._placement)
        if new := not self._ranks:
            self._ranks = [
                spawn(job, LearnerActor, job.config.learner, size, **self._learner_placement) for _ in range(size)
            ]
        try:
            self._await_nodes()
            if new and size > 1:
                (address,) = self._get([remote(self._ranks[0], LearnerActor.listen)()])
                self._get([remote(actor, LearnerActor.join)(rank, *address) for rank, actor in enumerate(self._ranks)])
        except StateLost:
            self._kill_ranks()
            raise

    def _await_workers(self) -> None:
        while self.workers < self._pool.least:
            self._stop.raise_if_requested()
            self._pool.wait()

    def _await_nodes(self) -> None:
        self._pool.may_spawn = False
        placed = [remote(actor, Actor.ping)() for actor in (self._memory, *self._ranks)]
        for waits in count():
            deadline = time.monotonic() + ROOM_SECONDS
            while time.monotonic() < deadline and (placed := [*{*placed} - self._pool.wait(placed)]):
                self._stop.raise_if_requested()
            if not placed:
                break
            self._pool.make_room()
            if not waits:
                self._say("waiting for the cluster to have room for the learner and the memory")
        self._pool.may_spawn = True

    def _kill_ranks(self) -> None:
        while self._ranks:
            ray.kill(self._ranks.pop())

    def _get(self, calls: list[Ref[R]], *, interruptible: bool = False) -> list[R]:
        """The calls' results. It stops at the first error, since other ranks may be waiting for the one that raised."""
        pending = {*calls}
        while pending:
            if interruptible:
                self._stop.raise_if_requested()
            for call in self._pool.wait([*pending]):
                pending.remove(call)
                try:
                    ray.get(call)
                except RayError as error:
                    raise self._explain(error, pending) from None
        return ray.get(calls)

    def _explain(self, error: RayError, others: set[Ref[R]]) -> BaseException:
        if isinstance(root_cause(error), T2spoError):
            return root_cause(error)
        if is_loss(error):
            return StateLost(f"the learner or the memory died: {summarize(error)}")
        deadline = time.monotonic() + PEER_SECONDS
        while len(self._ranks) > 1 and others and (left := deadline - time.monotonic()) > 0:
            for call in ray.wait([*others], timeout=left)[0]:
                others.remove(call)
                try:
                    ray.get(call)
                except RayError as theirs:
                    if is_loss(theirs) or isinstance(root_cause(theirs), T2spoError):
                        return self._explain(theirs, set())
        return error

    def _spawn_worker(self, peers: int) -> Handle[RolloutActor]:
        placement = self._placement or {"scheduling_strategy": "SPREAD"}
        return spawn(self._job, RolloutActor, self._config.rollout, peers, **placement)

    def _workers_asked_for(self) -> int | None:
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + SCALE_SECONDS
            with suppress(T2spoError):  # the next write reports a run folder that stays out of reach
                return self._job.run.workers_asked_for()
        return None

    def _ranks_together(self) -> dict[str, Any]:
        """Scheduling options that put the learner's ranks on as few nodes as have room, since they exchange weights."""
        learner = self._config.learner
        if learner.ranks == 1 or not learner.demand:
            return {}
        together = placement_group([learner.demand] * learner.ranks, strategy="PACK")
        return {"scheduling_strategy": PlacementGroupSchedulingStrategy(together)}

    def _one_gpu(self) -> dict[str, Any]:
        """Scheduling options that put all actors on one GPU. Left to itself, Ray may use several."""
        demands = [each.demand for each in self._needs.values()]
        bundle = {name: sum(demand.get(name, 0) for demand in demands) for demand in demands for name in demand}
        return {"scheduling_strategy": PlacementGroupSchedulingStrategy(placement_group([bundle | {"GPU": 1}]), 0)}


def _all_respond(actors: Sequence[Handle[Actor]]) -> bool:
    """Whether all the actors answer. One that is still busy may be waiting for a dead peer, and counts as dead."""
    try:
        ray.get([remote(actor, Actor.ping)() for actor in actors], timeout=PROBE_SECONDS)
    except RayError:
        return False
    return True
