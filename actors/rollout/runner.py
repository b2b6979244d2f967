"""The episodes of one environment or agent: its objects, its replays after a fault, and its judge."""

import logging
from concurrent import futures
from dataclasses import dataclass, replace
from typing import Any

from actors.rollout.agents.hosted import Hosts
from actors.rollout.agents.player import AgentPlayer
from actors.rollout.env_calls import CLOSE_SECONDS, EnvCalls, EnvCrash, EnvHang, EnvThread
from actors.rollout.episode import EnvPlayer, Policy
from actors.rollout.limits import PromptTooLong
from actors.rollout.policies import ModelPolicy
from envs import Env, EnvSpec, Outcome
from envs.checked import Checked
from t2spo_ray.config import Config
from t2spo_ray.text import loggable
from t2spo_ray.types import Assignment, Ending, Episode

logger = logging.getLogger(__name__)


@dataclass
class _Instance:
    """An environment or an agent, and its thread if it blocks."""

    thread: EnvThread | None
    env: Env | None = None


class EnvRunner:
    """Plays one environment's assignments, and keeps its objects for later episodes.

    An episode that cannot be played raises, or with `set_aside` comes back with its `fault`.
    """

    def __init__(self, policy: Policy, env_spec: EnvSpec, calls: EnvCalls, config: Config, has_critic: bool) -> None:
        self._env_spec = env_spec
        self._calls = calls
        self._attempts = config.rollout.retries + 1
        self._idle: list[_Instance] = []
        self._closing: set[futures.Future[None]] = set()
        self._has_judge = False
        prompter = env_spec.prompter(think=config.thinks)
        model = policy if isinstance(policy, ModelPolicy) else None
        self._is_model = model is not None
        self._player: EnvPlayer | AgentPlayer
        self._maker: Any = env_spec
        """It has an `EnvSpec`'s `make` and `blocking`."""
        if model and env_spec.is_agent:
            self._maker = Hosts(env_spec, calls, config)
            self._player = AgentPlayer(model, self._maker, prompter, config, has_critic)
        else:
            self._player = EnvPlayer(policy, prompter, calls, config, model.prompt if model and has_critic else None)

    async def play(self, assignment: Assignment, *, set_aside: bool) -> Episode:
        """The assignment's episode. It is played again after a fault that is not the policy's."""
        task = assignment.task
        task_type = self._env_spec.task_type(task)
        fault: EnvCrash | PromptTooLong
        for _ in range(self._attempts):
            instance = self._take()
            try:
                env = await self._env_of(instance)
                if isinstance(env, Checked) and env.has_task_types:
                    task_type = await self._calls.call(env.task_type, task, thread=instance.thread)
                episode = await self._player.play(env, instance.thread, assignment)
            except BaseException as error:
                self._close(instance, error)
                if isinstance(error, PromptTooLong):
                    fault = error
                    break
                if not isinstance(error, EnvCrash):
                    raise
                logger.warning("the environment crashed on %s: %s", loggable(task), error)
                times = f"the environment crashed {self._attempts} times on {task}"
                fault = EnvCrash(f"{times}, last with {error}. Repair or remove that task")
                fault.__cause__ = error
            else:
                if episode.error:  # the error may have left the object in any state
                    self._close(instance)
                else:
                    self._idle.append(instance)
                return replace(episode, task_type=task_type)
        return _set_aside(assignment, task_type, fault, allowed=set_aside)

    async def judge(self, group: list[Episode], *, set_aside: bool) -> list[Episode]:
        """A finished group, with the rewards that the environment's `score` gives, if it has one.

        Episodes with a fault or an error stay as they are. If `score` keeps failing, the whole group is set aside.
        """
        sound = [episode for episode in group if not (episode.fault or episode.error)]
        if not (self._has_judge and sound):
            return group
        for _ in range(self._attempts):
            instance = self._take()
            try:
                env = await self._env_of(instance)
                assert isinstance(env, Checked)
                outcomes = iter(await self._calls.call(env.score, sound, thread=instance.thread))
            except BaseException as error:
                self._close(instance, error)
                if not isinstance(error, EnvCrash):
                    raise
                fault = EnvCrash(f"the judge failed {self._attempts} times on {sound[0].assignment.task}: {error}")
            else:
                self._idle.append(instance)
                return [each if each.fault or each.error else _rewarded(each, next(outcomes)) for each in group]
        return [_set_aside(each.assignment, each.task_type, fault, allowed=set_aside) for each in group]

    def close(self) -> None:
        """Close the objects that are kept for later episodes, and any endpoint."""
        while self._idle:
            self._close(self._idle.pop())
        futures.wait(self._closing.copy(), CLOSE_SECONDS)
        if isinstance(self._player, AgentPlayer):
            self._player.close()

    def _take(self) -> _Instance:
        return self._idle.pop() if self._idle else _Instance(EnvThread() if self._maker.blocking else None)

    async def _env_of(self, instance: _Instance) -> Env:
        if instance.env is None:
            instance.env = await self._calls.call(self._maker.make, thread=instance.thread)
            instance.thread = instance.thread or (EnvThread() if instance.env.blocking else None)
            self._has_judge = self._is_model and isinstance(instance.env, Checked) and instance.env.is_judge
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
    return Episode(assignment, [], "truncated", "", task_type=task_type, fault=str(fault))


def _rewarded(episode: Episode, outcome: Outcome) -> Episode:
    """The episode with a judge's outcome in place of its own rewards."""
    last = episode.steps[-1]
    steps = [step.changed(reward=outcome.reward if step is last else 0.0) for step in episode.steps]
    ending: Ending = "success" if outcome.success else "failure" if episode.success else episode.ending
    cut_off = episode.cut_off if ending == "truncated" else None
    info = {**episode.info, **outcome.info}
    return replace(episode, steps=steps, score=outcome.reward, ending=ending, cut_off=cut_off, info=info)
