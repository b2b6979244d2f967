"""The rollout loop: episodes run concurrently, and none waits for another's step."""

import asyncio
import logging
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass, replace

from actors.rollout.agents.player import AgentPlayer
from actors.rollout.engines import Engine
from actors.rollout.env_calls import EnvCalls, EnvCrash, EnvHang, EnvThread
from actors.rollout.limits import PromptTooLong
from actors.rollout.player import EnvPlayer, Sampling
from envs import Env, EnvSpec
from t2spo_ray.config import Config
from t2spo_ray.method.algorithm import Needs
from t2spo_ray.method.registry import algorithm_needs
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.messages import MessageEncoder
from t2spo_ray.types import Assignment, Episode, Step

logger = logging.getLogger(__name__)

CLOSE_SECONDS = 10
"""How long the end of a run waits for blocking environments to close."""


@dataclass
class _Instance:
    """An environment or an agent, and its thread if it blocks."""

    thread: EnvThread | None
    env: Env | None = None


class RolloutLoop:
    """Plays assignments on environments or with agents, with one engine as the policy.

    `needs` are the algorithm's. Giving them spares a worker from loading a user's algorithm file.
    """

    def __init__(
        self, engine: Engine, chat: Chat, env_spec: EnvSpec, config: Config, needs: Needs | None = None
    ) -> None:
        self._env_spec, self._config = env_spec, config
        self._idle: list[_Instance] = []
        self._closing: set[futures.Future[None]] = set()
        self.calls = EnvCalls()
        self.steps = 0
        """The number of steps played so far, which shows that nothing hangs."""
        prompter, critic = env_spec.prompter(think=config.thinks), (needs or algorithm_needs(config)).critic
        sampling = Sampling(engine, chat, MessageEncoder(chat), prompter, self.calls, config, critic, self._count_step)
        self._new_steps = sampling.new_steps
        self._player = AgentPlayer(sampling) if env_spec.is_agent else EnvPlayer(sampling)

    async def collect(
        self, assignments: Sequence[Assignment], version: int, *, set_aside: bool = False
    ) -> list[Episode]:
        """One episode for each assignment, in their order. `version` is that of the engine's weights.

        An episode that cannot be played raises, or with `set_aside` comes back with its `fault`.
        """
        slots = asyncio.Semaphore(self._config.rollout.concurrency)

        async def in_slot(assignment: Assignment) -> Episode:
            try:
                async with slots:
                    return await self._play_with_retries(assignment, version)
            except (EnvCrash, PromptTooLong) as fault:
                if not set_aside:
                    raise
                logger.warning("an episode is set aside: %s", fault)
                return Episode(assignment, [], "truncated", "", fault=str(fault))

        episodes = [asyncio.create_task(in_slot(assignment)) for assignment in assignments]
        try:
            return await asyncio.gather(*episodes)
        finally:
            for game in episodes:
                game.cancel()

    def take_new_steps(self) -> list[Step]:
        """The training steps that were sampled since the last call, with `learner.early_reference`."""
        taken = self._new_steps.copy()
        self._new_steps.clear()
        return taken

    def close(self) -> None:
        """Close the environments that are kept for later episodes, and any endpoint."""
        while self._idle:
            self._close(self._idle.pop())
        futures.wait(self._closing.copy(), CLOSE_SECONDS)
        if isinstance(self._player, AgentPlayer):
            self._player.close()

    def _count_step(self) -> None:
        self.steps += 1

    def _close(self, instance: _Instance) -> None:
        def report(closed: futures.Future[None]) -> None:
            self._closing.discard(closed)
            if crash := closed.exception():
                logger.warning("closing an environment failed with %s", crash)

        if instance.thread:
            if instance.env is not None:
                self._closing.add(closing := instance.thread.submit(instance.env.close))
                closing.add_done_callback(report)
            instance.thread.end()
        elif instance.env is not None:
            try:
                self.calls.inline(instance.env.close)
            except EnvCrash as crash:
                logger.warning("closing an environment failed with %s", crash)

    async def _play_with_retries(self, assignment: Assignment, version: int) -> Episode:
        attempts = self._config.rollout.retries + 1
        for _ in range(attempts):
            instance = self._idle.pop() if self._idle else _Instance(EnvThread() if self._env_spec.blocking else None)
            try:
                if instance.env is None:
                    instance.env = await self.calls.call(self._env_spec.make, thread=instance.thread)
                    instance.thread = instance.thread or (EnvThread() if instance.env.blocking else None)
                episode = await self._player.play(instance.env, instance.thread, assignment, version)
            except BaseException as error:
                self._close(_Instance(instance.thread) if isinstance(error, EnvHang) else instance)
                if not isinstance(error, EnvCrash):
                    raise
                logger.warning("the environment crashed on %s: %s", assignment.task, cause := error)
            else:
                self._idle.append(instance)
                return replace(episode, task_type=self._env_spec.task_type(assignment.task))
        raise EnvCrash(
            f"the environment crashed {attempts} times on {assignment.task}, last with {cause}. "
            "Repair or remove that task"
        ) from cause
