"""Which episodes are conversations, and the tool calls in their replies."""

import re

from t2spo_ray.config import EnvConfig, names_a_file
from t2spo_ray.types import Episode, Step

CALL = re.compile(r"""[^\s(]++\((?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[^'"()])*+\)""")
"""A `ToolCall` in words: a name, and arguments whose only parentheses are in their strings."""


def is_conversation(episodes: list[Episode], config: EnvConfig) -> bool:
    """Whether the policy wrote chat messages, and not commands.

    A run folder does not say that its `env.name` is an agent. But an agent's episodes have no final observation.
    """
    by_agent = names_a_file(config.name) and not any(episode.final_observation for episode in episodes)
    return by_agent or config.context == "conversation" or config.reply != "tags"


def calls_in(action: str, reply: str) -> list[str]:
    """The calls that a reply made, each in words. An action that is just part of the reply's text is none."""
    if action in reply:
        return []
    calls = []
    start = 0
    while match := CALL.match(action, start):
        calls.append(match[0])
        start = match.end() + len("; ")
    return calls if "; ".join(calls) == action else []


def is_answered_by_tool(step: Step, config: EnvConfig) -> bool:
    """Whether a tool's message came next: the result of a call, or an environment's error for an unreadable one."""
    return bool(calls_in(step.action, step.text)) or (config.reply == "tools" and step.malformed and bool(step.action))
