"""The rollout actor."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from actors.rollout.engines import UpdatableEngine, WeightReceiver, make_engine
from actors.workers.base import Actor
from actors.workers.handles import Ref
from t2spo_ray.types import Assignment, Episode, Step

if TYPE_CHECKING:
    from actors.rollout.env_calls import EnvCalls
    from actors.rollout.loop import RolloutLoop


@dataclass(frozen=True)
class WeightUpdate:
    """The weights that a worker must have before it plays."""

    number: int = 0
    """A count of broadcasts. `version` will not do, since it repeats when a run goes back to a checkpoint."""
    version: int = 0
    """The number of rounds that the weights were trained for."""
    buckets: tuple[Ref[bytes], ...] = ()
    """Empty if the engine has them already: from disk, or pushed by the learner."""


class RolloutActor(Actor):
    """A rollout worker: an engine, and the `RolloutLoop` that it serves."""

    _engine: UpdatableEngine
    _loop: "RolloutLoop | None" = None
    _update_number = 0
    _loading: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Load the engine with round 0's weights."""
        from actors.rollout.loop import RolloutLoop
        from t2spo_ray.modeling.chat import Chat

        with self._policy() as folder:
            chat = Chat.load(folder, self._config)
            self._engine = make_engine(folder, chat.stop_ids, self._config)
        self._loop = RolloutLoop(self._engine, chat, self._env_spec(), self._config, self._job.needs)

    def env_calls(self) -> "EnvCalls":
        """The loop's calls into its environments, for a watchdog in the same process."""
        assert self._loop
        return self._loop.calls

    async def pulse(self) -> int:
        """A count that grows for as long as play goes on, as a heartbeat."""
        return self._loop.steps + self._loop.calls.ticks if self._loop else 0

    async def play(self, assignments: list[Assignment], weights: WeightUpdate) -> tuple[list[Episode], None]:
        """The assignments' episodes, played with these weights; and an empty receipt that the driver can wait on."""
        assert self._loop
        if weights.buckets and weights.number > self._update_number:
            self._update_number, self._loading = weights.number, asyncio.create_task(self._load(weights, self._loading))
        if self._loading:
            await asyncio.shield(self._loading)  # a cancelled call must not leave half the weights
        return await self._loop.collect(assignments, weights.version, set_aside=True), None

    async def take_new_steps(self) -> list[Step]:
        """The training steps that were sampled since the last call."""
        assert self._loop
        return self._loop.take_new_steps()

    async def load(self, buckets: AsyncIterable[bytes]) -> None:
        """Replace the engine's weights."""
        await self._engine.load(buckets)

    async def sleep(self) -> None:
        await self._engine.sleep()

    async def pause(self) -> None:
        await self._receiver.pause()

    async def transfer(self, method: str, arguments: dict[str, Any]) -> None:
        await self._receiver.transfer(method, arguments)

    async def resume(self) -> None:
        await self._receiver.resume()

    async def close(self) -> None:
        if self._loop:
            self._loop.close()
            self._engine.close()

    @property
    def _receiver(self) -> WeightReceiver:
        assert isinstance(self._engine, WeightReceiver)
        return self._engine

    async def _load(self, weights: WeightUpdate, earlier: asyncio.Task[None] | None) -> None:
        async def buckets() -> AsyncIterator[bytes]:
            for reference in weights.buckets:
                yield await reference

        if earlier:
            await earlier
        await self.load(buckets())
