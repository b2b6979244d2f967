"""From a reply to what it does in an environment: `env.reply`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from envs import Env, Observation, Prompter, ToolError
from envs.checked import CheckedEnv, plain
from t2spo_ray.config import Config
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.replies import format_reply, parse_reply
from t2spo_ray.modeling.tool_calls import ToolCallParser
from t2spo_ray.types import Message, ToolCall, ToolSchema


@dataclass(frozen=True)
class Move:
    """What a reply asks for: a command, or tool calls."""

    action: str
    """The command, or the calls in words."""
    malformed: bool = False
    calls: tuple[ToolCall, ...] = ()
    error: str = ""
    """Why a tool call could not be read."""

    @classmethod
    def calling(cls, *calls: ToolCall) -> "Move":
        """The move that makes these calls."""
        return cls("; ".join(map(str, calls)), calls=calls)


class ReplyFormat(Protocol):
    """A way to read replies."""

    def read(self, text: str, tools: Sequence[ToolSchema]) -> Move:
        """The move in any text that the policy can write."""


class Tags:
    """A command in action tags, after any reasoning."""

    def __init__(self, chat: Chat, prompter: Prompter) -> None:
        self._chat, self._prompter = chat, prompter

    def read(self, text: str, tools: Sequence[ToolSchema]) -> Move:
        written, malformed = parse_reply(text, think=self._prompter.think, opened=self._chat.opens_reasoning)
        return Move(self._prompter.command(written), malformed)


class Text:
    """The reply as it is."""

    def read(self, text: str, tools: Sequence[ToolSchema]) -> Move:
        return Move(text, malformed=not text.strip())


class Tools:
    """Tool calls in the model's own format. A reply with none is a command, without its reasoning."""

    def __init__(self, chat: Chat) -> None:
        self._parser = ToolCallParser(chat)

    def read(self, text: str, tools: Sequence[ToolSchema]) -> Move:
        if (parsed := self._parser.parse(text, tools)).calls:
            return Move.calling(*parsed.calls)
        return Move(parsed.content, bool(parsed.error) or not parsed.content, error=parsed.error)


def reply_format(chat: Chat, prompter: Prompter, config: Config) -> ReplyFormat:
    """The format that `env.reply` selects."""
    formats: dict[str, ReplyFormat] = {"tags": Tags(chat, prompter), "text": Text(), "tools": Tools(chat)}
    return formats[config.env.reply]


def write_command(command: str, config: Config, thought: str | None = None) -> str:
    """The well-formed reply that gives a command."""
    return format_reply(command, thought) if config.env.reply == "tags" else command


def begin(env: Env, task: str, config: Config) -> tuple[Observation, list[ToolSchema]]:
    """Reset the environment, and return the first observation and the episode's tools."""
    first = env.reset(task)
    return first, env.tools() if isinstance(env, CheckedEnv) and config.env.reply == "tools" else []


def perform(env: Env, move: Move) -> tuple[Observation, list[Message], bool]:
    """Make a move. Returns what follows, a tool message for each call, and whether any call was bad.

    Calls run in their order, until one ends the episode.
    """
    if move.error:
        return Observation(text := f"Error: {move.error}"), [{"role": "tool", "content": text}], True
    if not move.calls:
        return env.step(move.action), [], False
    assert isinstance(env, CheckedEnv)
    seen: list[Observation] = []
    bad = False
    for call in move.calls:
        try:
            seen.append(env.call(call))
        except ToolError as error:
            seen.append(Observation(plain(f"Error: {error}")))
            bad = True
        if seen[-1].done:
            break
    results = [
        {"role": "tool", "name": c.name, "content": each.text} for c, each in zip(move.calls, seen, strict=False)
    ]
    text, info = "\n".join(each.text for each in seen), {key: at for each in seen for key, at in each.info.items()}
    return replace(seen[-1], text=text, reward=sum(each.reward for each in seen), info=info), results, bad
