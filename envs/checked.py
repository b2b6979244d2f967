"""Users' environments and agents, checked against the protocols and given their optional parts."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from decimal import Decimal
from functools import partial
from numbers import Real
from typing import Any

from PIL.Image import Image
from pydantic import ValidationError
from pydantic_core import to_json

from envs.contract import optional_methods
from envs.conversations import ChatMessage
from envs.event_loop import awaited, is_async, run_on_loop
from envs.protocol import Closes, Endpoint, HasTools, MayBlock, Observation, Outcome
from envs.random_state import RandomState
from envs.row_images import with_images
from envs.rows import Row
from envs.task_files import TaskFiles
from envs.tools import Tool, ToolError
from t2spo_ray.errors import ConfigError
from t2spo_ray.pictures import Picture, pictures_in
from t2spo_ray.types import Episode, Message, ToolCall, ToolSchema

MAX_REWARD = 10**9
INFO_NAME = re.compile(r"[\w./-]{1,64}")


class Checked:
    """What a user's environment and a user's agent have in common."""

    def __init__(self, inner: Any, task_files: TaskFiles | None = None) -> None:
        self.inner = inner
        self._task_files = task_files
        self._is_async = is_async(type(inner))
        self.methods = optional_methods(inner)
        may_block = isinstance(inner, MayBlock) and bool(inner.blocking)
        self.blocking = self._is_async or may_block or "score" in self.methods
        self._random = RandomState()

    def tasks(self, split: str) -> Sequence[str]:
        if self._task_files:
            return self._task_files.ids(split)
        given = self.invoke(self.inner.tasks, split)
        if isinstance(given, (str, set, frozenset)) or not (tasks := list(given or ())):
            raise self._broken("tasks", f"must give a list of task ids for {split!r}, and gave {given!r:.80}")
        if wrong := [task for task in tasks if not isinstance(task, str)]:
            raise self._broken("tasks", f"must give strings, and gave {wrong[0]!r:.80}")
        if len({*tasks}) < len(tasks):
            raise self._broken("tasks", f"gave {Counter(tasks).most_common(1)[0][0]!r} more than once")
        return [*map(plain, tasks)]

    def close(self) -> None:
        if isinstance(self.inner, Closes):
            self.invoke(self.inner.close)

    def invoke(self, function: Callable[..., Any], *arguments: object) -> Any:
        """The result of one of the object's functions, which may be `async def`."""
        if self._is_async:
            return run_on_loop(partial(function, *arguments))
        with nullcontext() if self.blocking else self._random.in_use():  # swapping global state is not thread-safe
            found = function(*arguments)
        return awaited(found)

    def task_type(self, task: str) -> str:
        return plain(str(self.invoke(self.inner.task_type, self._given(task)) or ""))

    def score(self, episodes: list[Episode]) -> list[Outcome]:
        """What the object's judge gives each episode of a group."""
        row = self._task_files.row(episodes[0].assignment.task) if self._task_files else None
        scores = self.invoke(self.inner.score, [replace(episode, row=row) for episode in episodes])
        scores = scores.tolist() if hasattr(scores, "tolist") else scores  # an array or a tensor
        if not isinstance(scores, (list, tuple)) or len(scores) != len(episodes):
            raise self._broken("score", f"must give a list of {len(episodes)} rewards, and gave {scores!r:.80}")
        return [as_outcome(score, self._name("score")) for score in scores]

    def _given(self, task: str) -> str | Row:
        """A task as the object gets it."""
        return self._task_files.row(task) if self._task_files else task

    def _name(self, method: str) -> str:
        return f"{type(self.inner).__name__}.{method}"

    def _broken(self, method: str, fault: str) -> ConfigError:
        return ConfigError(f"{self._name(method)} {fault}")


class CheckedEnv(Checked):
    """A user's environment, as a `Env`."""

    _tools: dict[str, Tool]

    def reset(self, task: str) -> Observation:
        first = self._checked("reset", self.invoke(self.inner.reset, self._given(task)))
        if first.done:
            raise self._broken("reset", f"gave an episode that is already done, on {task!r}")
        return first

    def step(self, action: str) -> Observation:
        return self._checked("step", self.invoke(self.inner.step, action))

    def tools(self) -> list[ToolSchema]:
        """The tools of the episode that `reset` has just begun."""
        found = self.inner.tools if isinstance(self.inner, HasTools) else None
        given = self.invoke(found) if callable(found) else found
        if not (isinstance(given, (list, tuple)) and all(isinstance(t, Tool) or callable(t) for t in given)):
            raise self._broken("tools", f"must give a list of functions for env.reply=tools, and gave {given!r:.80}")
        self._tools = {
            tool.name: tool for tool in (each if isinstance(each, Tool) else Tool.of(each) for each in given)
        }
        if len(self._tools) < len(given):
            raise self._broken("tools", "gave two tools of one name")
        return [tool.schema for tool in self._tools.values()]

    def call(self, call: ToolCall) -> Observation:
        """The result of one of those tools. A bad call is rejected, with the reason as its text."""
        try:
            if call.name not in self._tools:
                raise ToolError(f"there is no tool {call.name!r:.80}. The tools are: {', '.join(self._tools)}")
            result = self.invoke(self._tools[call.name].function, call.arguments)
        except ToolError as error:
            result = Observation(f"Error: {error}", rejected=True)
        if not isinstance(result, Observation):
            result = _as_observation(result)
        return self._checked(call.name, result)

    def expert(self) -> str | ToolCall:
        return self.invoke(self.inner.expert)

    def end_episode(self) -> None:
        """Tell the environment that its episode is over, also if it was cut off."""
        self.invoke(self.inner.end_episode)

    def _checked(self, method: str, seen: object) -> Observation:
        if not isinstance(seen, Observation):
            raise self._broken(
                method, f"must return an envs.Observation, not {seen!r:.80}. For Gymnasium, use envs.GymText"
            )
        for text in (seen.text, seen.goal):
            if not isinstance(text, str):
                raise self._broken(method, f"gave a text that is no string: {text!r:.80}")
        if not isinstance(seen.actions, (list, tuple)) or not all(isinstance(item, str) for item in seen.actions):
            raise self._broken(method, f"gave actions that are no list of strings: {seen.actions!r:.80}")
        outcome = as_outcome(Outcome(seen.reward, seen.success, seen.info), self._name(method))
        if seen.success and not seen.done:
            raise self._broken(method, "gave success without done. A success ends the episode")
        if not isinstance(seen.images, (list, tuple)):
            raise self._broken(method, f"gave images that are no list: {seen.images!r:.80}")
        try:
            images = tuple(map(Picture.of, seen.images))
            messages = [self._with_text(method, each) for each in seen.messages and with_images(seen.messages, images)]
        except ValueError as error:
            raise (
                error if isinstance(error, ConfigError) else self._broken(method, f"gave images, but {error}")
            ) from None
        return Observation(
            plain(seen.text),
            [*map(plain, seen.actions)],
            done=bool(seen.done),
            truncated=bool(seen.truncated),
            messages=messages,
            images=pictures_in(messages) or images,
            goal=plain(seen.goal),
            rejected=bool(seen.rejected),
            opponents_turn=bool(seen.opponents_turn),
            **vars(outcome),
        )

    def _with_text(self, method: str, message: Message) -> Message:
        """The message with its content as one string, if that is in parts or missing."""
        if isinstance(message, dict) and isinstance(message.get("content"), str):
            return message
        try:
            return ChatMessage.model_validate(message).for_template()
        except ValidationError:
            fault = f"gave a message that lacks a role, or whose content is not text or images: {message!r:.80}"
            raise self._broken(method, fault) from None


class CheckedAgent(Checked):
    """A user's agent, which plays whole episodes by calling the endpoint."""

    def __init__(self, inner: Any, task_files: TaskFiles | None = None) -> None:
        super().__init__(inner, task_files)
        self.blocking = True

    def run(self, task: str, endpoint: Endpoint) -> Outcome:
        """Play an episode, and return how it went."""
        return as_outcome(self.invoke(self.inner.run, self._given(task), endpoint), self._name("run"))

    def reset(self, _: str) -> Observation:
        raise ConfigError(
            f"{type(self.inner).__name__} is an agent, which only a policy's endpoint can play. It has no keyboard "
            "play and no demonstrations: set warmstart.data, or warmstart.steps=0 and a pretrained model.name"
        )

    step = reset


def _as_observation(result: object) -> Observation:
    """A tool's result as text. PIL images in it are shown as pictures, and named by their number in any JSON."""
    if isinstance(result, (str, Image)):
        return Observation(result) if isinstance(result, str) else Observation("", images=[result])
    images: list[Image] = []

    def named(value: object) -> str:
        if not isinstance(value, Image):
            return str(value)
        images.append(value)
        return f"image {len(images)}"

    return Observation(to_json(result, fallback=named).decode(), images=images)


def as_outcome(result: object, origin: str) -> Outcome:
    """The checked outcome that a user's function gave. A `bool` states success, and a number does not."""
    given = result if isinstance(result, Outcome) else Outcome(result)  # type: ignore[arg-type]
    reward, success = _scalar(given.reward), _scalar(given.success)
    if not (isinstance(reward, Real) and abs(float(reward)) <= MAX_REWARD):
        raise ConfigError(
            f"{origin} gave a reward that is no finite number within ±{MAX_REWARD:,}: {reward!r:.80}. Write "
            "`return float(score)`, or to say more, `return envs.Outcome(float(score), success, {NAME: number})`"
        )
    if isinstance(success, (Real, str, Mapping)) and success not in (0, 1, ""):
        raise ConfigError(f"{origin} gave a success that is not True, False or None: {success!r:.80}")
    if given is not result and isinstance(reward, bool):
        success = reward
    if not isinstance(given.info, Mapping) or not all(is_metric(*item) for item in given.info.items()):
        fault = "an info that does not map short names to finite numbers"
        raise ConfigError(f"{origin} gave {fault}: {given.info!r:.80}")
    info = {plain(name): float(value) for name, value in given.info.items()}
    return Outcome(float(reward), None if success is None else bool(success), info)


def stated_success(info: Mapping[str, Any]) -> bool | None:
    """What an `info` of Gymnasium's kind says of success, if anything."""
    stated = info.get("success", info.get("is_success"))
    return None if stated is None else bool(stated)


def _scalar(value: Any) -> Any:
    """The Python number in a `Decimal`, or in an array or a tensor of one element. Any other value stays as it is."""
    if isinstance(value, Decimal):
        return float(value)
    return value.item() if hasattr(value, "shape") and math.prod(value.shape) == 1 else value


def is_metric(name: object, value: object) -> bool:
    """Whether an entry of an `info` can be logged."""
    is_number = isinstance(number := _scalar(value), Real) and abs(float(number)) < 1e100
    return is_number and isinstance(name, str) and bool(INFO_NAME.fullmatch(name))


def plain(text: str) -> str:
    """The text as a plain `str` that UTF-8 can hold. A subclass from the user's file could not be sent to an actor."""
    return str.encode(text, errors="replace").decode()
