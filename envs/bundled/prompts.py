"""The environment of `env.reward`: a row's prompt, one reply, and a user's functions that score it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from envs.checked import as_outcome
from envs.conversations import Conversation
from envs.event_loop import awaited
from envs.protocol import Observation
from envs.rows import Row
from t2spo_ray.types import Message


class Prompts:
    """Each `reward(row, reply)` gives a number, a `bool` or an `Outcome`, and may be `async`.

    The score is their weighted sum. Only the first can state success, since a later one may only check the format.
    """

    blocking = True  # a reward may wait for a sandbox or for a model

    def __init__(self, rewards: Mapping[str, Callable[[Row, str], Any]], weights: Sequence[float]) -> None:
        self._rewards = rewards
        self._weights = weights

    def reset(self, row: Row) -> Observation:
        self._row = row
        messages = prompt_messages(row)
        if not messages:
            return Observation(row["prompt"])
        return Observation("\n".join(message["content"] for message in messages), messages=messages)

    def step(self, reply: str) -> Observation:
        outcomes = [
            as_outcome(awaited(reward(self._row, reply)), f"env.reward, which is called as {name}(row, reply),")
            for name, reward in self._rewards.items()
        ]
        info = {name: value for each in outcomes for name, value in each.info.items()}
        if len(outcomes) > 1:
            info |= {name: each.reward for name, each in zip(self._rewards, outcomes, strict=True)}
        score = sum(weight * each.reward for weight, each in zip(self._weights, outcomes, strict=True))
        return Observation("", reward=score, done=True, success=outcomes[0].success, info=info)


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
