"""Moves, and what they do in an environment: a command is a step, and tool calls run in their order."""

from dataclasses import dataclass, replace

from envs import Env, Observation, ToolError
from envs.checked import CheckedEnv, plain
from t2spo_ray.config import Config
from t2spo_ray.modeling.replies import format_reply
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
        text = f"Error: {move.error}"
        return Observation(text), [{"role": "tool", "content": text}], True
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
    text = "\n".join(each.text for each in seen)
    info = {name: value for each in seen for name, value in each.info.items()}
    return replace(seen[-1], text=text, reward=sum(each.reward for each in seen), info=info), results, bad
