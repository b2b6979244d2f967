"""The driver's side of the Ray actors."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from statistics import median

import ray
from ray.exceptions import RayError

from actors.backends.protocol import StateLost
from actors.backends.ray.cluster import spawn
from actors.backends.ray.dispatch import Dispatcher, Rollout
from actors.backends.ray.placement import on_card, scheduling_strategies
from actors.backends.ray.pool import Worker, WorkerPool
from actors.backends.stopping import StopSignal
from actors.workers import Job, LearnerActor, MemoryActor, RolloutActor, WeightUpdate, required_actors
from actors.workers.base import Actor
from actors.workers.faults import is_loss, root_cause, summarize
from actors.workers.handles import A, Handle, R, Ref, by_reference, remote, remote_pair
from actors.workers.memory import RoundSummary, Ties
from t2spo_ray.errors import T2spoError
from t2spo_ray.types import Assignment, Episode, Metrics, Readings, ScoredBatch

CLOSE_SECONDS = 10
PROBE_SECONDS = 5
ROOM_SECONDS = 30
"""How long the learner or the memory waits for a node before a worker gives up its place."""
PEER_SECONDS = 90
"""How long to wait for Ray to confirm that a node is gone. Until then, a dead rank shows only as its peers' errors."""
SCALE_SECONDS = 1


class RayBackend:
    """A `Backend` of Ray actors. Episodes and weights go from actor to actor; the driver holds only references."""

    def __init__(self, job: Job, stop: StopSignal, say: Callable[[str], None]) -> None:
        self._job = job
        self._config = job.config
        self._stop = stop
        self._say = say
        self._needs = {section: each for section, (_, each) in required_actors(job.config).items()}
        self._strategies = scheduling_strategies(job.config)
        self._cards: dict[Handle[RolloutActor], int] = {}
        self._pool = WorkerPool(job.config.rollout, self._spawn_worker, self._workers_asked_for, say)
        self._dispatcher = Dispatcher(self._pool, self._play, self._deliver)
        self._memory_actor: Handle[MemoryActor] | None = None
        self._ranks: list[Handle[LearnerActor]] = []
        self._weights = WeightUpdate()
        self._next_look = 0.0
        self._broken_pushes = 0

    @property
    def workers(self) -> int:
        return len(self._pool.ready)

    @property
    def _memory(self) -> Handle[MemoryActor]:
        assert self._memory_actor
        return self._memory_actor

    def restore(self, round: int) -> None:
        first = self._memory_actor is None
        checkpoint = self._job.run.checkpoint(round) if round else None
        self._dispatcher.clear()
        self._replace_dead_actors()
        restoring = [remote(rank, LearnerActor.restore)(checkpoint, round) for rank in self._ranks]
        self._get([*restoring, remote(self._memory, MemoryActor.restore)(checkpoint)], interruptible=True)
        if first:
            self._await_workers()

    def start(self, assignments: list[Assignment]) -> Rollout:
        return self._dispatcher.submit(assignments)

    def is_played(self, rollout: Rollout) -> bool:
        return not rollout.missing

    def finish(self, rollout: Rollout, earlier: Ref[list[Episode]] | None = None) -> Ref[list[Episode]]:
        self._stop.raise_if_requested()
        # A shared GPU's engine must start between two updates, and may take longer than the others need for a rollout.
        while self._config.run.shared_gpu and self.workers < self._pool.least and self._pool.may_grow:
            self._stop.raise_if_requested()
            self._pool.wait()
        while not rollout.is_done():
            self._stop.raise_if_requested()
            self._push()  # to any worker that has joined, since the learner is idle now
            self._dispatcher.advance(self._able_workers())
        join = remote_pair(self._memory, MemoryActor.join)
        episodes, receipt = join(by_reference(earlier) if earlier else None, *map(by_reference, rollout.parts()))
        self._get([receipt])
        return episodes

    def ties(self, episodes: Ref[list[Episode]]) -> Ties:
        return self._get([remote(self._memory, MemoryActor.ties)(by_reference(episodes))])[0]

    def transcript(self, episodes: Ref[list[Episode]]) -> str:
        (episode,) = self._get([remote(self._memory, MemoryActor.example)(by_reference(episodes))])
        return self._get([remote(self._ranks[0], LearnerActor.transcript)(episode)])[0]

    def read(self, episodes: Ref[list[Episode]]) -> Ref[Readings]:
        if self._config.run.shared_gpu:  # the GPU is the learner's until the next broadcast
            self._pool.hold_starts()
            self._pool.ask(self._pool.ready, "sleep")
        calls = [remote_pair(rank, LearnerActor.read)(by_reference(episodes)) for rank in self._ranks]
        self._get([receipt for _, receipt in calls])
        return calls[0][0]

    def credit(
        self, round: int, episodes: Ref[list[Episode]], readings: Ref[Readings]
    ) -> tuple[Ref[ScoredBatch], RoundSummary]:
        batch, report = remote_pair(self._memory, MemoryActor.credit)(
            round, by_reference(episodes), by_reference(readings)
        )
        if round < self._config.run.rounds:
            remote(self._memory, MemoryActor.prepare_snapshot)()  # not awaited: the next batch would raise any error
        return batch, self._get([report])[0]

    def update(self, batch: Ref[ScoredBatch]) -> Metrics:
        return self._get([remote(rank, LearnerActor.update)(by_reference(batch)) for rank in self._ranks])[0]

    def broadcast(self, version: int) -> None:
        self._pool.may_spawn = True
        number = self._weights.number + 1
        if self._config.transfer != "objects":
            self._weights = WeightUpdate(number, version)
            self._push()
            return
        buckets = self._get([remote(rank, LearnerActor.publish)() for rank in self._ranks])[0]
        self._weights = WeightUpdate(number, version, buckets)
        for worker in self._pool.ready:  # not awaited: the worker's next episodes would raise any error
            remote(worker.actor, RolloutActor.catch_up)(self._weights)

    def probe(self) -> None:
        for steps in self._pool.ask(self._able_workers(), "probe", self._weights).values():
            self._get([remote(rank, LearnerActor.check_probe)(steps) for rank in self._ranks])

    def tool_share(self) -> float:
        return median(self._pool.ask(self._pool.ready, "tool_share").values() or [0.0])

    def record_evaluation(self, round: int, episodes: Ref[list[Episode]]) -> Metrics:
        return self._get([remote(self._memory, MemoryActor.record_evaluation)(round, by_reference(episodes))])[0]

    def undo_after(self, round: int) -> bool:
        self._dispatcher.clear()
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
        self._dispatcher.clear()
        closing = [remote(worker.actor, RolloutActor.close)() for worker in self._pool.ready]
        ray.wait(closing, num_returns=len(closing), timeout=CLOSE_SECONDS)

    def _play(self, worker: Worker, assignments: list[Assignment]) -> tuple[Ref[list[Episode]], Ref[None]]:
        return remote_pair(worker.actor, RolloutActor.play)(assignments, self._weights, self._dispatcher.keeps_hanging)

    def _deliver(self, episodes: Ref[list[Episode]]) -> tuple[Ref[list[Episode]], Ref[None]]:
        return remote_pair(self._memory, MemoryActor.copy)(by_reference(episodes))

    def _able_workers(self) -> list[Worker]:
        """The workers that have the present weights, or can fetch them from the object store."""
        return [
            each for each in self._pool.ready if self._weights.buckets or each.update_number == self._weights.number
        ]

    def _push(self) -> None:
        """Send the weights over NCCL or CUDA IPC to the workers that are behind."""
        behind = [worker for worker in self._pool.ready if worker.update_number != self._weights.number]
        if self._config.transfer == "objects" or not behind:
            return
        behind = [*self._pool.ask(behind, "pause")]
        if not behind:
            return
        learner_lives = True
        try:
            pushing = [remote(rank, LearnerActor.push)([worker.actor for worker in behind]) for rank in self._ranks]
            fault = ray.get(pushing, timeout=self._config.rollout.hang_seconds)[0]
        except RayError as error:
            fault = summarize(error)
            learner_lives = False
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
        for worker in self._pool.ask(behind, "resume", self._weights.version):
            worker.update_number = self._weights.number

    def _replace_dead_actors(self) -> None:
        size = self._config.learner.ranks
        if not _all_respond(self._ranks):
            self._kill_ranks()
        if self._memory_actor and not _all_respond([self._memory]):
            ray.kill(self._memory)
            self._memory_actor = None
        self._memory_actor = self._memory_actor or self._spawn(MemoryActor, "estimator")
        new = not self._ranks
        if new:
            self._ranks = [self._spawn(LearnerActor, "learner", size, card) for card in range(size)]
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
        unplaced = {remote(actor, Actor.ping)() for actor in (self._memory, *self._ranks)}
        for waits in count():
            deadline = time.monotonic() + ROOM_SECONDS
            while unplaced and time.monotonic() < deadline:
                self._stop.raise_if_requested()
                unplaced -= self._pool.wait([*unplaced])
            if not unplaced:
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
            for call in self._dispatcher.advance(self._able_workers(), pending):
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
        while len(self._ranks) > 1 and others and time.monotonic() < deadline:
            for call in ray.wait([*others], timeout=1)[0]:
                others.remove(call)
                try:
                    ray.get(call)
                except RayError as theirs:
                    if is_loss(theirs) or isinstance(root_cause(theirs), T2spoError):
                        return self._explain(theirs, set())
        return error

    def _spawn(self, kind: type[A], section: str, peers: int = 1, card: int = 0) -> Handle[A]:
        strategy = on_card(self._strategies[section], self._job.config, card)
        return spawn(self._job, kind, self._needs[section], peers, scheduling_strategy=strategy)

    def _spawn_worker(self, peers: int) -> Handle[RolloutActor]:
        self._cards = {worker.actor: self._cards[worker.actor] for worker in self._pool.workers}
        card = min({*range(len(self._cards) + 1)} - {*self._cards.values()})
        actor = self._spawn(RolloutActor, "rollout", peers, card)
        self._cards[actor] = card
        return actor

    def _workers_asked_for(self) -> int | None:
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + SCALE_SECONDS
            with suppress(T2spoError):  # the next write reports a run folder that stays out of reach
                return self._job.run.workers_asked_for()
        return None


def _all_respond(actors: Sequence[Handle[Actor]]) -> bool:
    """Whether all the actors answer. One that is still busy may be waiting for a dead peer, and counts as dead."""
    try:
        ray.get([remote(actor, Actor.ping)() for actor in actors], timeout=PROBE_SECONDS)
    except RayError:
        return False
    return True
