"""Moves, and what they do in an environment: a command is a step, and tool calls run in their order."""

from dataclasses import dataclass, replace

from envs import Env, Observation
from envs.checked import CheckedEnv
from t2spo_ray.config import Config
from t2spo_ray.modeling.replies import format_reply
from t2spo_ray.pictures import with_pictures
from t2spo_ray.text import without_secrets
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
    first = _without_secrets(env.reset(task))
    return first, without_secrets(env.tools()) if isinstance(env, CheckedEnv) and config.env.reply == "tools" else []


def perform(env: Env, move: Move) -> tuple[Observation, list[Message]]:
    """Make a move. Returns what follows, and a tool message for each call.

    Calls run in their order, until one ends the episode.
    """
    if move.error:
        text = f"Error: {move.error}"
        return Observation(text, rejected=True), [{"role": "tool", "content": text}]
    if not move.calls:
        return _without_secrets(env.step(move.action)), []
    assert isinstance(env, CheckedEnv)
    seen: list[Observation] = []
    for call in move.calls:
        seen.append(_without_secrets(env.call(call)))
        if seen[-1].done:
            break
    results = [
        with_pictures({"role": "tool", "name": call.name, "content": each.text}, each.images)
        for call, each in zip(move.calls, seen, strict=False)
    ]
    return replace(
        seen[-1],
        text="\n".join(each.text for each in seen),
        images=[picture for each in seen for picture in each.images],
        reward=sum(each.reward for each in seen),
        info={name: value for each in seen for name, value in each.info.items()},
        rejected=any(each.rejected for each in seen),
    ), results


def _without_secrets(seen: Observation) -> Observation:
    """Secrets go before the policy reads them, so that the stored text and tokens are exactly what it read."""
    fields = without_secrets(vars(seen))
    return seen if fields is vars(seen) else replace(seen, **fields)
