"""The rollout actor."""

import asyncio
import gc
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from actors.rollout.engines import Request, UpdatableEngine, WeightReceiver, make_engine
from actors.rollout.loop import RolloutLoop
from actors.rollout.policies import ModelPolicy
from actors.workers.base import Actor
from actors.workers.handles import Ref
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.prompt import Prompt
from t2spo_ray.types import Assignment, Episode, Step

PROBES = ("You are in a room.", "The answer is", "1, 2, 3,", "Task: open the")
PROBE_TOKENS = 16


@dataclass(frozen=True)
class WeightUpdate:
    """The weights that a worker must have before it plays."""

    number: int = 0
    """A count of broadcasts. `version` will not do, since it repeats when a run goes back to a checkpoint."""
    version: int = 0
    """The number of rounds that the weights were trained for."""
    buckets: tuple[Ref[bytes], ...] = ()
    """Empty if the learner pushes them."""


class RolloutActor(Actor):
    """A rollout worker: an engine, and the `RolloutLoop` that it serves."""

    loop: RolloutLoop | None = None
    _engine: UpdatableEngine
    _model: ModelPolicy
    _update_number = 0
    _loading: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Build the engine. It starts without the policy's weights, so that a transfer which skips any will show."""
        with self._policy() as folder:
            chat = Chat.load(folder, self._config)
            self._engine = make_engine(folder, chat.stop_ids, self._config, blank=True)
        self._model = ModelPolicy(self._engine, chat, self._config)
        self.loop = RolloutLoop(self._model, self._env_spec(), self._config, has_critic=self._job.needs.critic)
        if self._config.run.ray:  # this process is the actor's alone, and all that it has built so far lasts as long
            gc.freeze()  # vLLM makes objects for every token, and each full collection would scan all modules again

    async def pulse(self) -> int:
        """A heartbeat: a count that grows for as long as episodes make progress."""
        return self._model.replies + self.loop.calls.ticks if self.loop else 0

    async def tool_share(self) -> float:
        """The share of its playing time in which the engine has waited for environments, tools or agents."""
        playing = self.loop.playing.seconds if self.loop else 0
        if not (self.loop and playing):
            return 0.0
        return max(playing - self._model.sampling.seconds, self.loop.calls.stalling.seconds) / playing

    async def play(
        self, assignments: list[Assignment], weights: WeightUpdate, isolated: bool = False
    ) -> tuple[list[Episode], None]:
        """The assignments' episodes, played with these weights or newer ones; and a `None` to wait on."""
        assert self.loop
        if isolated:
            self.loop.isolate()
        await self.catch_up(weights)
        return await self.loop.collect(assignments, set_aside=True), None

    async def probe(self, weights: WeightUpdate) -> list[Step]:
        """A few short replies to fixed texts, whose log-probabilities the learner can check."""
        await self.catch_up(weights)

        async def sample(text: str) -> Step:
            prompt = np.array(self._model.chat.encode_text(text)[: self._config.rollout.prompt_tokens], np.int32)
            request = Request(Prompt(prompt), self._config.rollout.temperature, seed=len(text), max_tokens=PROBE_TOKENS)
            reply, version = await self._model.generate(request)
            return Step(text, (), prompt, reply, "", "", malformed=False, admissible=True, version=version)

        return await asyncio.gather(*map(sample, PROBES))

    async def catch_up(self, weights: WeightUpdate) -> None:
        """Load these weights from the object store, unless the engine has them or gets them pushed."""
        if weights.buckets and weights.number > self._update_number:
            self._update_number = weights.number
            self._loading = asyncio.create_task(self._fetch(weights, self._loading))
        if self._loading:
            await asyncio.shield(self._loading)  # a cancelled call must not leave half the weights

    async def load(self, buckets: AsyncIterable[bytes], version: int) -> None:
        """Replace the engine's weights, between two steps of the episodes in play."""
        await self._model.pause()
        await self._engine.load(buckets)
        self._model.resume(version)

    async def sleep(self) -> None:
        await self._engine.sleep()

    async def pause(self) -> None:
        await self._model.pause()
        await self._receiver.pause()

    async def transfer(self, method: str, arguments: dict[str, Any]) -> None:
        await self._receiver.transfer(method, arguments)

    async def resume(self, version: int) -> None:
        await self._receiver.resume()
        self._model.resume(version)

    async def close(self) -> None:
        if self._loading:  # the last round's weights, whose load would end in an error once the engine is gone
            await asyncio.wait([self._loading])
        if self.loop:
            self.loop.close()
            self._engine.close()

    @property
    def _receiver(self) -> WeightReceiver:
        assert isinstance(self._engine, WeightReceiver)
        return self._engine

    async def _fetch(self, weights: WeightUpdate, earlier: asyncio.Task[None] | None) -> None:
        async def buckets() -> AsyncIterator[bytes]:
            for reference in weights.buckets:
                yield await reference

        if earlier:
            await earlier
        await self.load(buckets(), weights.version)
