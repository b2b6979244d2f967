"""The environment of `env.reward`: a row's prompt, one reply, and a user's function that scores it."""

from collections.abc import Callable
from typing import Any

from envs.checked import as_outcome
from envs.event_loop import awaited
from envs.protocol import Observation
from envs.row_images import COLUMN, MARK
from envs.rows import Row
from envs.task_files import prompt_messages


class Prompts:
    """`reward(row, reply)` gives a number, a `bool` or an `Outcome`. It may be `async`."""

    blocking = True  # a reward may wait for a sandbox or for a model

    def __init__(self, reward: Callable[[Row, str], Any]) -> None:
        self._reward = reward

    def reset(self, row: Row) -> Observation:
        self._row = row
        if isinstance(row["prompt"], str) and not (row.get(COLUMN) and MARK in row["prompt"]):
            return Observation(row["prompt"], images=row.get(COLUMN, ()))
        messages = prompt_messages(row)
        return Observation("\n".join(message["content"] for message in messages), messages=messages)

    def step(self, reply: str) -> Observation:
        outcome = as_outcome(awaited(self._reward(self._row, reply)), "env.reward, which is called as (row, reply),")
        return Observation("", reward=outcome.reward, done=True, success=outcome.success, info=outcome.info)
