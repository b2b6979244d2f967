"""The environment of `env.reward`: a row's prompt, one reply, and a user's function that scores it."""

from collections.abc import Callable
from typing import Any

from envs.checked import as_outcome
from envs.conversations import Conversation
from envs.event_loop import awaited
from envs.protocol import Observation
from envs.rows import Row
from t2spo_ray.types import Message


class Prompts:
    """`reward(row, reply)` gives a number, a `bool` or an `Outcome`. It may be `async`."""

    blocking = True  # a reward may wait for a sandbox or for a model

    def __init__(self, reward: Callable[[Row, str], Any]) -> None:
        self._reward = reward

    def reset(self, row: Row) -> Observation:
        self._row = row
        messages = prompt_messages(row)
        if not messages:
            return Observation(row["prompt"])
        return Observation("\n".join(message["content"] for message in messages), messages=messages)

    def step(self, reply: str) -> Observation:
        outcome = as_outcome(awaited(self._reward(self._row, reply)), "env.reward, which is called as (row, reply),")
        return Observation("", reward=outcome.reward, done=True, success=outcome.success, info=outcome.info)


def prompt_messages(row: Row) -> list[Message]:
    """The messages of a row's `prompt`, or none if that is a text. Any other prompt raises a `ValueError`."""
    prompt = row.get("prompt")
    if isinstance(prompt, str) and prompt.strip():
        return []
    if not isinstance(prompt, list):
        raise ValueError(f"`prompt` must be a text or a list of messages, and is {prompt!r:.40}. The row has {[*row]}")
    messages = Conversation(messages=prompt).for_template()
    if messages[-1]["role"] not in ("user", "tool"):
        raise ValueError("the last message of `prompt` must be one that the policy can answer")
    return messages
