"""The episodes of one environment or agent: its objects, its replays after a fault, and its judge."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent import futures
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from joblib import cpu_count

from actors.rollout.agents.hosted import Hosts
from actors.rollout.agents.player import AgentPlayer
from actors.rollout.env_calls import (
    CLOSE_SECONDS,
    EnvCalls,
    EnvCrash,
    EnvHang,
    EnvThread,
    NeedsOwnProcess,
    backoff,
    newly_read,
)
from actors.rollout.episode import EnvPlayer, Policy
from actors.rollout.isolation import Isolation
from actors.rollout.limits import PromptTooLong
from actors.rollout.policies import ModelPolicy
from actors.rollout.remote import RemotePolicy
from actors.rollout.rewards import with_costs_of_rejected_steps, with_outcome, with_threshold
from envs import Env, EnvSpec, Outcome
from envs.checked import Checked
from t2spo_ray.config import Config
from t2spo_ray.text import loggable, without_secrets
from t2spo_ray.types import Assignment, Episode

T = TypeVar("T")

logger = logging.getLogger(__name__)


@dataclass
class _Instance:
    """An environment or an agent, and its thread if it blocks."""

    maker: Any
    thread: EnvThread | None
    env: Env | None = None


class EnvRunner:
    """Plays one environment's assignments, and keeps its objects for later episodes.

    An episode that cannot be played raises, or with `set_aside` comes back with its `fault`.
    """

    def __init__(self, policy: Policy, env_spec: EnvSpec, calls: EnvCalls, config: Config, has_critic: bool) -> None:
        self._env_spec = env_spec
        self._calls = calls
        self._config = config
        self._turns: asyncio.Semaphore | None = None
        self._idle: list[_Instance] = []
        self._closing: set[futures.Future[None]] = set()
        self._has_judge = False
        prompter = env_spec.prompter(think=config.thinks)
        model = policy if isinstance(policy, (ModelPolicy, RemotePolicy)) else None
        self._is_model = model is not None
        self._player: EnvPlayer | AgentPlayer
        self._maker: Any = env_spec
        """It has an `EnvSpec`'s `make` and `blocking`."""
        if model and env_spec.is_agent:
            self._maker = Hosts(env_spec, calls, config)
            self._player = AgentPlayer(model, self._maker, prompter, config, has_critic)
        else:
            critic_prompt = model.prompt if isinstance(model, ModelPolicy) and has_critic else None
            self._player = EnvPlayer(policy, prompter, calls, config, critic_prompt)

    async def play(self, assignment: Assignment, *, set_aside: bool) -> Episode:
        """The assignment's episode. It is played again after a fault that is not the policy's."""
        task = assignment.task
        task_type = self._env_spec.task_type(task)

        async def attempt(env: Env, thread: EnvThread | None) -> Episode:
            nonlocal task_type
            if isinstance(env, Checked) and "task_type" in env.methods:
                task_type = await self._calls.call(env.task_type, task, thread=thread)
            return await self._player.play(env, thread, assignment)

        try:
            episode = await self._retried(attempt, task, self._config.rollout.retries)
        except PromptTooLong as fault:
            return _set_aside(assignment, task_type, fault, allowed=set_aside)
        except EnvCrash as crash:
            if not crash.episode:
                times = f"the environment crashed {self._config.rollout.retries + 1} times on {task}"
                remedy = (
                    "Repair or remove that task"
                    if crash.retry_after is None
                    else "For longer outages, raise rollout.retries"
                )
                repeated = EnvCrash(f"{times}, last with {crash}. {remedy}")
                repeated.__cause__ = crash
                return _set_aside(assignment, task_type, repeated, allowed=set_aside)
            episode = crash.episode
        return replace(episode, task_type=without_secrets(task_type), files=newly_read())

    async def finish(self, group: list[Episode], *, set_aside: bool) -> list[Episode]:
        """A group that has been played, with its final rewards and successes."""
        group = with_costs_of_rejected_steps(group)
        try:
            group = await self._judged(group) if self._has_judge else group
        except EnvCrash as crash:
            times = self._config.rollout.retries + 1
            fault = EnvCrash(f"the judge failed {times} times on {group[0].assignment.task}: {crash}")
            return [_set_aside(each.assignment, each.task_type, fault, allowed=set_aside) for each in group]
        group[0] = replace(group[0], files=group[0].files + newly_read())
        return [with_threshold(episode, self._config.env.success_threshold) for episode in group]

    def isolate(self) -> None:
        """Give each object of an environment a process of its own from now on. `Hosts` does so for agents."""
        if self._maker is self._env_spec:
            self._maker = Isolation(self._env_spec, self._config.rollout.hang_seconds)

    def close(self) -> None:
        """Close the objects that are kept for later episodes, and any endpoint."""
        while self._idle:
            self._close(self._idle.pop())
        futures.wait(self._closing.copy(), CLOSE_SECONDS)
        if isinstance(self._player, AgentPlayer):
            self._player.close()
        elif isinstance(self._maker, Isolation):
            self._maker.close()

    async def _judged(self, group: list[Episode]) -> list[Episode]:
        """The group with the rewards that the environment's `score` gives. One that makes it raise is a failure."""
        sound = [at for at, episode in enumerate(group) if not (episode.fault or episode.error)]
        try:
            outcomes = await self._score([group[at] for at in sound], self._config.rollout.retries) if sound else []
        except EnvCrash as crash:
            if not (crash.traceback and (errors := await self._errors_in_judging(group, sound))):
                raise
            blamed = {at: with_outcome(group[at], Outcome(0.0)).with_error(error) for at, error in errors.items()}
            return await self._judged([blamed.get(at, episode) for at, episode in enumerate(group)])
        judged = {at: with_outcome(group[at], outcome) for at, outcome in zip(sound, outcomes, strict=True)}
        return [judged.get(at, episode) for at, episode in enumerate(group)]

    async def _errors_in_judging(self, group: list[Episode], places: list[int]) -> dict[int, str]:
        """By place, the traceback for each episode that the judge cannot score on its own."""
        for copies in (1, 2):  # a judge that compares episodes may fail on any single one
            errors = {}
            for at in places:
                try:
                    await self._score([group[at]] * copies, retries=0)
                except EnvCrash as crash:
                    if not crash.traceback:
                        raise
                    errors[at] = crash.traceback
            if len(errors) < len(places):
                break
        return errors

    async def _score(self, episodes: list[Episode], retries: int) -> Any:
        def attempt(env: Any, thread: EnvThread | None) -> Awaitable[Any]:
            return self._calls.call(env.score, episodes, thread=thread)

        return await self._retried(attempt, episodes[0].assignment.task, retries)

    async def _retried(self, attempt: Callable[[Env, EnvThread | None], Awaitable[T]], task: str, retries: int) -> T:
        """The result of an attempt with an idle object, or after a crash with a new one. The last crash is raised."""
        crashes: list[EnvCrash] = []
        while True:
            instance = self._take()
            try:
                result = await attempt(await self._env_of(instance), instance.thread)
            except BaseException as error:
                self._close(instance, error)
                if not isinstance(error, EnvCrash):
                    raise
                if isinstance(error, NeedsOwnProcess) and instance.maker is self._env_spec:
                    # An alarm counts wall time, so calls that shared a core would run into it.
                    self._turns = self._turns or asyncio.Semaphore(cpu_count())
                    self.isolate()
                    continue
                logger.warning("the environment crashed on %s: %s", loggable(task), error)
                if len(crashes) == retries:
                    error.episode = error.episode if all(each.episode for each in crashes) else None
                    raise
                await self._calls.pause(backoff(error, len(crashes), self._config.rollout))
                crashes.append(error)
            else:
                if isinstance(result, Episode) and result.error:  # the error may have left the object in any state
                    self._close(instance)
                else:
                    self._idle.append(instance)
                return result

    def _take(self) -> _Instance:
        while self._idle:
            if (instance := self._idle.pop()).maker is self._maker:
                return instance
            self._close(instance)
        return _Instance(self._maker, EnvThread(self._turns) if self._maker.blocking else None)

    async def _env_of(self, instance: _Instance) -> Env:
        if instance.env is None:
            timed = not isinstance(instance.maker, Isolation)
            instance.env = await self._calls.call(instance.maker.make, thread=instance.thread, timed=timed)
            instance.thread = instance.thread or (EnvThread() if instance.env.blocking else None)
            self._has_judge = self._is_model and isinstance(instance.env, Checked) and "score" in instance.env.methods
        return instance.env

    def _close(self, instance: _Instance, cause: BaseException | None = None) -> None:
        """Close an object, unless it hangs and may still be running, and end its thread."""

        def report(closed: futures.Future[None]) -> None:
            self._closing.discard(closed)
            if crash := closed.exception():
                logger.warning("closing an environment failed with %s", crash)

        env = None if isinstance(cause, EnvHang) else instance.env
        if instance.thread:
            if env is not None:
                closed = instance.thread.submit(env.close)
                self._closing.add(closed)
                closed.add_done_callback(report)
            instance.thread.end()
        elif env is not None:
            try:
                self._calls.inline(env.close)
            except EnvCrash as crash:
                logger.warning("closing an environment failed with %s", crash)


def _set_aside(assignment: Assignment, task_type: str, fault: Exception, *, allowed: bool) -> Episode:
    if not allowed:
        raise fault
    logger.warning("an episode is set aside: %s", loggable(str(fault)))
    return Episode(
        assignment, [], "truncated", "", task_type=task_type, fault=loggable(str(fault)), states_success=False
    )
