"""The rollout loop: episodes run concurrently, and none waits for another's step."""

import asyncio
import logging
from collections.abc import Coroutine, Sequence
from concurrent import futures
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from actors.rollout.agents.player import AgentPlayer
from actors.rollout.env_calls import EnvCalls, EnvCrash, EnvHang, EnvThread
from actors.rollout.episode import EnvPlayer, Policy
from actors.rollout.limits import PromptTooLong
from actors.rollout.policies import ModelPolicy
from envs import Env, EnvSpec
from t2spo_ray.config import Config
from t2spo_ray.text import loggable
from t2spo_ray.types import Assignment, Episode

logger = logging.getLogger(__name__)

CLOSE_SECONDS = 10
"""How long the end of a run waits for blocking environments to close."""


@dataclass
class _Instance:
    """An environment or an agent, and its thread if it blocks."""

    thread: EnvThread | None
    env: Env | None = None


class RolloutLoop:
    """Plays assignments with one policy. It keeps the environments, and replays an episode after a fault.

    `has_critic` says that the state after a cut-off needs a prompt.
    """

    def __init__(self, policy: Policy, env_spec: EnvSpec, config: Config, *, has_critic: bool = False) -> None:
        self._env_spec = env_spec
        self._config = config
        self._idle: list[_Instance] = []
        self._closing: set[futures.Future[None]] = set()
        self.calls = EnvCalls()
        prompter = env_spec.prompter(think=config.thinks)
        model = policy if isinstance(policy, ModelPolicy) else None
        self._player: EnvPlayer | AgentPlayer
        if model and env_spec.is_agent:
            self._player = AgentPlayer(model, prompter, self.calls, config, has_critic)
        else:
            self._player = EnvPlayer(
                policy, prompter, self.calls, config, model.prompt if model and has_critic else None
            )

    async def collect(self, assignments: Sequence[Assignment], *, set_aside: bool = False) -> list[Episode]:
        """One episode for each assignment, in their order.

        An episode that cannot be played raises, or with `set_aside` comes back with its `fault`.
        """
        slots = asyncio.Semaphore(self._config.rollout.concurrency)

        async def in_slot(assignment: Assignment) -> Episode:
            try:
                async with slots:
                    return await self._play_with_retries(assignment)
            except (EnvCrash, PromptTooLong) as fault:
                if not set_aside:
                    raise
                logger.warning("an episode is set aside: %s", loggable(str(fault)))
                task_type = self._env_spec.task_type(assignment.task)
                return Episode(assignment, [], "truncated", "", task_type=task_type, fault=str(fault))

        episodes = [asyncio.create_task(in_slot(assignment)) for assignment in assignments]
        try:
            return await asyncio.gather(*episodes)
        finally:
            for episode in episodes:
                episode.cancel()

    def close(self) -> None:
        """Close the environments that are kept for later episodes, and any endpoint."""
        while self._idle:
            self._close(self._idle.pop())
        futures.wait(self._closing.copy(), CLOSE_SECONDS)
        if isinstance(self._player, AgentPlayer):
            self._player.close()

    def _close(self, instance: _Instance) -> None:
        def report(closed: futures.Future[None]) -> None:
            self._closing.discard(closed)
            if crash := closed.exception():
                logger.warning("closing an environment failed with %s", crash)

        if instance.thread:
            if instance.env is not None:
                closed = instance.thread.submit(instance.env.close)
                self._closing.add(closed)
                closed.add_done_callback(report)
            instance.thread.end()
        elif instance.env is not None:
            try:
                self.calls.inline(instance.env.close)
            except EnvCrash as crash:
                logger.warning("closing an environment failed with %s", crash)

    async def _play_with_retries(self, assignment: Assignment) -> Episode:
        attempts = self._config.rollout.retries + 1
        for _ in range(attempts):
            instance = self._idle.pop() if self._idle else _Instance(EnvThread() if self._env_spec.blocking else None)
            try:
                if instance.env is None:
                    instance.env = await self.calls.call(self._env_spec.make, thread=instance.thread)
                    instance.thread = instance.thread or (EnvThread() if instance.env.blocking else None)
                episode = await self._player.play(instance.env, instance.thread, assignment)
            except BaseException as error:
                self._close(_Instance(instance.thread) if isinstance(error, EnvHang) else instance)
                if not isinstance(error, EnvCrash):
                    raise
                cause = error
                logger.warning("the environment crashed on %s: %s", loggable(assignment.task), cause)
            else:
                if episode.error:  # the error may have left the object in any state
                    self._close(instance)
                else:
                    self._idle.append(instance)
                return replace(episode, task_type=self._env_spec.task_type(assignment.task))
        raise EnvCrash(
            f"the environment crashed {attempts} times on {assignment.task}, last with {cause}. "
            "Repair or remove that task"
        ) from cause


def play_in_turn(
    policy: Policy, env_spec: EnvSpec, config: Config, assignments: Sequence[Assignment], *, set_aside: bool = False
) -> list[Episode]:
    """The episodes of a policy that can follow only one at a time, such as a script or a person."""
    alone = config.model_copy(update={"rollout": config.rollout.model_copy(update={"concurrency": 1})})
    with closing(RolloutLoop(policy, env_spec, alone)) as loop:
        return run_to_end(loop.collect(assignments, set_aside=set_aside))


def run_to_end(playing: Coroutine[Any, Any, list[Episode]]) -> list[Episode]:
    """`asyncio.run`, which in Python 3.11 takes seconds to format a large result for a message that it never shows."""
    episodes: list[Episode] = []

    async def keep() -> None:
        episodes.extend(await playing)

    asyncio.run(keep())
    return episodes
