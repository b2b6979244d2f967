"""The rollout loop: episodes run concurrently, and none waits for another's step."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

from actors.rollout.engines import Engine, Request
from envs import Env, EnvSpec, Observation, Turn
from envs.prompter import view_state
from t2spo_ray.config import Config
from t2spo_ray.errors import ConfigError, T2spoError
from t2spo_ray.method.algorithm import Needs
from t2spo_ray.method.registry import algorithm_needs
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.replies import format_reply, parse_reply
from t2spo_ray.runs.schedule import derive_seed
from t2spo_ray.types import Assignment, CutOff, Episode, StateView, Step, Tokens

logger = logging.getLogger(__name__)


class EnvCrash(T2spoError):
    """An environment raised in the middle of an episode. That is no failure of the policy's."""


class RolloutLoop:
    """Plays assignments on environments, with one engine as the policy.

    `needs` are the algorithm's. Giving them spares a worker from loading a user's algorithm file.
    """

    def __init__(
        self, engine: Engine, chat: Chat, env_spec: EnvSpec, config: Config, needs: Needs | None = None
    ) -> None:
        self._needs = needs or algorithm_needs(config)
        self._engine, self._chat, self._env_spec, self._config = engine, chat, env_spec, config
        self._think = not config.rollout.constrained
        self._prompter = env_spec.prompter(think=self._think)
        self._encode = lru_cache(config.rollout.concurrency)(chat.encode_prompt)  # a group often has one prompt
        self._idle: list[Env] = []
        self.steps = 0
        """The number of steps played so far, which shows that nothing hangs."""

    async def collect(self, assignments: Sequence[Assignment], version: int) -> list[Episode]:
        """One episode for each assignment, in their order. `version` is that of the engine's weights."""
        slots = asyncio.Semaphore(self._config.rollout.concurrency)

        async def in_slot(assignment: Assignment) -> Episode:
            async with slots:
                return await self._play_with_retries(assignment, version)

        episodes = [asyncio.create_task(in_slot(assignment)) for assignment in assignments]
        try:
            return await asyncio.gather(*episodes)
        finally:
            for game in episodes:
                game.cancel()

    def close(self) -> None:
        """Close the environments that are kept for later episodes."""
        while self._idle:
            self._idle.pop().close()

    async def _play_with_retries(self, assignment: Assignment, version: int) -> Episode:
        attempts = self._config.rollout.retries + 1
        for _ in range(attempts):
            env = self._idle.pop() if self._idle else self._env_spec.make()
            try:
                episode = await self._play(env, assignment, version)
            except EnvCrash as crash:
                logger.warning("the environment crashed on %s: %s", assignment.task, crash)
                env.close()
                cause = crash
            except asyncio.CancelledError:
                env.close()
                raise
            else:
                self._idle.append(env)
                return episode
        raise EnvCrash(
            f"the environment crashed {attempts} times on {assignment.task}, last with {cause}. "
            "Repair or remove that task"
        ) from cause

    async def _play(self, env: Env, assignment: Assignment, version: int) -> Episode:
        steps: list[Step] = []
        past: list[Turn] = []
        now, score = await _call(env, env.reset, assignment.task), 0.0
        while not now.done and len(steps) < self._config.env.max_steps:
            step = await self._act(assignment, past, now, version)
            past.append(Turn(now.text, step.action, now.actions))
            now = await _call(env, env.step, step.action)
            steps.append(replace(step, reward=now.reward))
            score += now.reward
            self.steps += 1
        cut, cut_off = now.ending == "truncated", None
        final = self._view(past, now) if cut else StateView()
        if cut and self._needs.critic:
            cut_off = CutOff(final.state, self._prompt(assignment, past, now))
        task_type, goal = self._env_spec.task_type(assignment.task), self._prompter.task(steps[0].observation)
        return Episode(assignment, steps, now.ending, now.text, score, task_type, cut_off, goal, final)

    def _prompt(self, assignment: Assignment, past: list[Turn], now: Observation) -> Tokens:
        prompt = self._encode(self._prompter.prompt(past, now))
        require_prompt_fits(len(prompt), assignment.task, self._config)
        return prompt

    def _view(self, past: list[Turn], now: Observation) -> StateView:
        return view_state(self._prompter, past, now, self._config.estimator.state_fields)

    async def _act(self, assignment: Assignment, past: list[Turn], now: Observation, version: int) -> Step:
        config, prompter = self._config, self._prompter
        prompt = self._prompt(assignment, past, now)
        commands = {}
        if config.rollout.constrained:
            choices = require_choices(prompter.choices(past, now), assignment.task, "rollout.constrained=false")
            commands = {self._chat.encode_reply(format_reply(action)): action for action in choices}
            require_reply_fits(max(map(len, commands)), config)

        request = Request(prompt, assignment.temperature, derive_seed(assignment.seed, len(past)), [*commands] or None)
        reply = await self._engine.generate(request)
        text = self._chat.decode(reply.ids)
        if commands:
            action, malformed = commands[tuple(reply.ids)], False
        else:
            written, malformed = parse_reply(text, think=self._think)
            action = prompter.command(written)
        return Step(
            observation=now.text,
            prompt=prompt,
            reply=reply,
            text=text,
            action=action,
            malformed=malformed,
            admissible=prompter.admits(action, now),
            version=version,
            **vars(self._view(past, now)),
        )


def require_choices(choices: list[str], task: str, remedy: str) -> list[str]:
    """The choices, if there are any. `remedy` is the setting that the error suggests."""
    if not choices:
        raise ConfigError(f"the environment lists no actions to choose from, on {task}. List them, or set {remedy}")
    return choices


def require_prompt_fits(tokens: int, task: str, config: Config) -> None:
    """Refuse a prompt that is over `rollout.max_prompt_tokens`."""
    if tokens > (limit := config.rollout.max_prompt_tokens):
        raise ConfigError(
            f"a prompt for {task} has {tokens} tokens, over rollout.max_prompt_tokens={limit}. "
            "Raise that limit, or shorten the prompt with a lower env.window or env.prompt=compact"
        )


def require_reply_fits(tokens: int, config: Config) -> None:
    """Refuse a command that is over `rollout.max_reply_tokens`."""
    if tokens > (limit := config.rollout.max_reply_tokens):
        raise ConfigError(f"a command takes {tokens} tokens, over rollout.max_reply_tokens={limit}. Raise that limit")


async def _call(env: Env, method: Callable[[str], Observation], argument: str) -> Observation:
    try:
        return await _in_thread(method, argument) if env.blocking else method(argument)
    except T2spoError:
        raise
    except Exception as error:
        raise EnvCrash(repr(error)) from error


async def _in_thread(method: Callable[[str], Observation], argument: str) -> Observation:
    """The method's result, from a thread.

    A thread cannot be cancelled, so a cancelled episode waits for it before its environment is closed.
    """
    call = asyncio.ensure_future(asyncio.to_thread(method, argument))
    try:
        return await asyncio.shield(call)
    except asyncio.CancelledError:
        await asyncio.wait([call])
        raise
