"""The rollout loop: episodes run concurrently, and none waits for another's step."""

import asyncio
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Any

from actors.rollout.env_calls import EnvCalls
from actors.rollout.episode import Policy
from actors.rollout.rewards import Feedback
from actors.rollout.runner import EnvRunner
from actors.rollout.stopwatch import Stopwatch
from actors.rollout.watching import guard_process, watch_files
from envs import EnvSpec
from envs.mix import split_id
from t2spo_ray.config import Config
from t2spo_ray.types import Assignment, Episode


class RolloutLoop:
    """Plays assignments with one policy, each in its task's environment.

    `has_critic` says that the state after a cut-off needs a prompt.
    """

    def __init__(self, policy: Policy, env_spec: EnvSpec, config: Config, *, has_critic: bool = False) -> None:
        self._of_users = [name for name, member in env_spec.members.items() if member.config.is_users]
        if self._of_users:
            watch_files()
        guard_process()
        self._concurrency = config.rollout.concurrency
        self.calls = EnvCalls(config.rollout.hang_seconds)
        self.playing = Stopwatch()
        self._runners = {
            name: EnvRunner(policy, member, self.calls, config.with_env(member.config), has_critic)
            for name, member in env_spec.members.items()
        }

    async def collect(self, assignments: Sequence[Assignment], *, set_aside: bool = False) -> list[Episode]:
        """One episode for each assignment, in their order. A group's assignments are next to each other.

        An episode that cannot be played raises, or with `set_aside` comes back with its `fault`.
        """
        slots = asyncio.Semaphore(self._concurrency)
        tasks: list[asyncio.Task[Any]] = []

        async def in_slot(runner: EnvRunner, assignment: Assignment) -> Episode:
            async with slots:
                return await runner.play(assignment, set_aside=set_aside)

        async def play_group(group: list[Assignment]) -> list[Episode]:
            name, task = split_id(group[0].task, self._runners)
            runner = self._runners[name]
            playing = [asyncio.create_task(in_slot(runner, replace(each, task=task))) for each in group]
            tasks.extend(playing)
            episodes = await runner.finish(await asyncio.gather(*playing), set_aside=set_aside)
            return [
                replace(episode, assignment=assignment, task_type=".".join(filter(None, [name, episode.task_type])))
                for episode, assignment in zip(episodes, group, strict=True)
            ]

        groups = groupby(assignments, key=lambda assignment: (assignment.group, assignment.task))
        tasks += [asyncio.create_task(play_group([*group])) for _, group in groups]
        try:
            with self.playing:
                return [episode for group in await asyncio.gather(*tasks) for episode in group]
        finally:
            for task in tasks:
                task.cancel()

    def isolate(self) -> None:
        """Run the user's environments in processes of their own from now on."""
        for name in self._of_users:
            self._runners[name].isolate()

    def close(self) -> None:
        """Close the environments, and any endpoint."""
        for runner in self._runners.values():
            runner.close()


def play_in_turn(
    policy: Policy, env_spec: EnvSpec, config: Config, assignments: Sequence[Assignment], *, set_aside: bool = False
) -> list[Episode]:
    """The episodes of a policy that can follow only one at a time, such as a script or a person."""
    alone = config.model_copy(update={"rollout": config.rollout.model_copy(update={"concurrency": 1})})
    with closing(RolloutLoop(policy, env_spec, alone)) as loop:
        return Feedback().completed(run_to_end(loop.collect(assignments, set_aside=set_aside)), env_spec.members)


def run_to_end(playing: Coroutine[Any, Any, list[Episode]]) -> list[Episode]:
    """Run a coroutine. Its result bypasses `asyncio.run`, which in Python 3.11 spends seconds on a `repr` of it."""
    episodes: list[Episode] = []

    async def keep() -> None:
        episodes.extend(await playing)

    with outside_running_loop():
        asyncio.run(keep())
    return episodes


@contextmanager
def outside_running_loop() -> Iterator[None]:
    """A context in which event loops can be run, also from a notebook's cell, which itself runs inside one.

    Suspending the outer loop is safe, since it is blocked on the cell. A separate thread would get no signals.
    """
    outer = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(outer)
        if outer:
            asyncio.set_event_loop(outer)
