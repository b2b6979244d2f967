"""The rollout loop: episodes run concurrently, and none waits for another's step."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

from actors.rollout.engines import Engine, Request
from actors.rollout.env_calls import EnvCalls, EnvCrash, EnvHang, where
from envs import Env, EnvSpec, Observation, Turn
from envs.prompter import view_state
from t2spo_ray.config import Config
from t2spo_ray.errors import ConfigError, T2spoError, UserCodeError
from t2spo_ray.method.algorithm import Needs
from t2spo_ray.method.registry import algorithm_needs
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.replies import format_reply, parse_reply
from t2spo_ray.runs.schedule import derive_seed
from t2spo_ray.types import Assignment, CutOff, Episode, StateView, Step, Tokens

logger = logging.getLogger(__name__)


class PromptTooLong(ConfigError):
    """A prompt is over `rollout.max_prompt_tokens`."""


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
        self.calls = EnvCalls()
        self.steps = 0
        """The number of steps played so far, which shows that nothing hangs."""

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

    def close(self) -> None:
        """Close the environments that are kept for later episodes."""
        while self._idle:
            self._close(self._idle.pop())

    def _close(self, env: Env) -> None:
        try:
            self.calls.inline(env.close)
        except EnvCrash as crash:
            logger.warning("closing an environment failed with %s", crash)

    async def _play_with_retries(self, assignment: Assignment, version: int) -> Episode:
        attempts = self._config.rollout.retries + 1
        for _ in range(attempts):
            env = None
            try:
                env = self._idle.pop() if self._idle else await self.calls.call(self._env_spec.make, blocking=False)
                episode = await self._play(env, assignment, version)
            except BaseException as error:
                if env is not None and not isinstance(error, EnvHang):
                    self._close(env)
                if not isinstance(error, EnvCrash):
                    raise
                logger.warning("the environment crashed on %s: %s", assignment.task, cause := error)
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
        now, score, overflowed = await self.calls.call(env.reset, assignment.task, blocking=env.blocking), 0.0, False
        while not now.done and len(steps) < self._config.env.max_steps:
            try:
                step = await self._act(assignment, past, now, version)
            except PromptTooLong:
                if overflowed := bool(steps):
                    break
                raise
            past.append(Turn(now.text, step.action, now.actions))
            now = await self.calls.call(env.step, step.action, blocking=env.blocking)
            steps.append(replace(step, reward=now.reward))
            score += now.reward
            self.steps += 1
        cut, cut_off = now.ending == "truncated", None
        with _blaming_the_prompter():
            final, goal = self._view(past, now) if cut else StateView(), self._prompter.task(steps[0].observation)
        if cut and self._needs.critic:
            try:
                cut_off = CutOff(final.state, self._prompt(assignment, past, now))
            except PromptTooLong:  # the critic cannot read it, so the state before it stands in
                cut_off = CutOff(final.state, steps[-1].prompt)
        task_type = self._env_spec.task_type(assignment.task)
        return Episode(assignment, steps, now.ending, now.text, score, task_type, cut_off, goal, final, overflowed)

    def _prompt(self, assignment: Assignment, past: list[Turn], now: Observation) -> Tokens:
        with _blaming_the_prompter():
            text = self._prompter.prompt(past, now)
        require_prompt_fits(len(prompt := self._encode(text)), assignment.task, self._config)
        return prompt

    def _view(self, past: list[Turn], now: Observation) -> StateView:
        return view_state(self._prompter, past, now, self._config.estimator.state_fields)

    async def _act(self, assignment: Assignment, past: list[Turn], now: Observation, version: int) -> Step:
        config, prompter = self._config, self._prompter
        prompt = self._prompt(assignment, past, now)
        with _blaming_the_prompter():
            view, choices = self._view(past, now), prompter.choices(past, now) if config.rollout.constrained else []
        commands = {self._chat.encode_reply(format_reply(action)): action for action in choices}
        if config.rollout.constrained:
            require_choices(choices, assignment.task, "rollout.constrained=false")
            require_reply_fits(max(map(len, commands)), config)

        request = Request(prompt, assignment.temperature, derive_seed(assignment.seed, len(past)), [*commands] or None)
        reply = await self._engine.generate(request)
        text = self._chat.decode(reply.ids)
        with _blaming_the_prompter():
            if commands:
                action, malformed = commands[tuple(reply.ids)], False
            else:
                written, malformed = parse_reply(text, think=self._think, opened=self._chat.opens_reasoning)
                action = prompter.command(written)
            admissible = prompter.admits(action, now)
        return Step(
            observation=now.text,
            prompt=prompt,
            reply=reply,
            text=text,
            action=action,
            malformed=malformed,
            admissible=admissible,
            version=version,
            **vars(view),
        )


def require_choices(choices: list[str], task: str, remedy: str) -> list[str]:
    """The choices, if there are any. `remedy` is the setting that the error suggests."""
    if not choices:
        raise ConfigError(f"the environment lists no actions to choose from, on {task}. List them, or set {remedy}")
    return choices


def require_prompt_fits(tokens: int, task: str, config: Config) -> None:
    """Refuse a prompt that is over `rollout.max_prompt_tokens`."""
    if tokens > (limit := config.rollout.max_prompt_tokens):
        raise PromptTooLong(
            f"a prompt for {task} has {tokens} tokens, over rollout.max_prompt_tokens={limit}. "
            "Raise that limit, or shorten the prompt with a lower env.window"
        )


def require_reply_fits(tokens: int, config: Config) -> None:
    """Refuse a command that is over `rollout.max_reply_tokens`."""
    if tokens > (limit := config.rollout.max_reply_tokens):
        raise ConfigError(f"a command takes {tokens} tokens, over rollout.max_reply_tokens={limit}. Raise that limit")


def require_few_faults(episodes: list[Episode], config: Config) -> list[Episode]:
    """The episodes that could be played. More than `rollout.max_set_aside` of a batch that could not stop the run."""
    faults, most = [episode.fault for episode in episodes if episode.fault], config.rollout.max_set_aside
    if len(faults) > most * len(episodes):
        raise T2spoError(
            f"{faults[0]}.\n{len(faults)} of {len(episodes)} episodes could not be played, "
            f"over rollout.max_set_aside={most:g}"
        )
    return [episode for episode in episodes if not episode.fault]


@contextmanager
def _blaming_the_prompter() -> Iterator[None]:
    try:
        yield
    except T2spoError:
        raise
    except (Exception, SystemExit) as error:
        raise UserCodeError(f"the environment's prompter raised {error!r}{where(error)}") from error
