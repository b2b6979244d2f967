"""Hands steps to the learner while their episodes still go on, so that its reference pass overlaps the rollout."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import ray
from ray.exceptions import RayError

from actors.backends.ray.pool import Worker, is_done
from actors.workers import LearnerActor, RolloutActor
from actors.workers.handles import Handle, Ref, remote
from t2spo_ray.types import Step


class EarlyReference:
    """The relay for one batch, played by the weights of `version`. The update itself does the steps that it misses.

    Whole episodes would come too late, since the long ones have most steps and end last. The steps pass through the
    driver, at least `block` at a time: with a reference to a lost worker's steps, a rank would wait for ever.
    """

    def __init__(
        self, ranks: Sequence[Handle[LearnerActor]], version: int, block: int, get: Callable[[list[Ref[None]]], object]
    ) -> None:
        self._ranks, self._version, self._block, self._get = ranks, version, block, get
        self._asked: dict[Worker, Ref[list[Step]]] = {}
        self._waiting: list[Step] = []
        self._running: list[Ref[None]] = []

    def advance(self, workers: Sequence[Worker]) -> None:
        """Fetch the workers' new steps, and give them to the learner if it is idle. This does not wait for either."""
        if self._running and not any(map(is_done, self._running)):
            return
        self.finish()
        for worker, answer in [*self._asked.items()]:
            if is_done(answer):
                with suppress(RayError):  # the pool sees to a lost worker
                    self._waiting += [
                        step for step in ray.get(self._asked.pop(worker)) if step.version == self._version
                    ]
        for worker in workers:
            if worker not in self._asked:
                self._asked[worker] = remote(worker.actor, RolloutActor.take_new_steps)()
        if len(self._waiting) >= self._block:
            steps, self._waiting = self._waiting, []
            self._running = [remote(rank, LearnerActor.run_reference)(steps) for rank in self._ranks]

    def finish(self) -> None:
        """Wait for the learner. A busy one would be taken for dead, and the last round could then not be saved."""
        running, self._running = self._running, []
        self._get(running)
