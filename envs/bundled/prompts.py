"""The environment of `env.reward`: a row's prompt, one reply, and a user's functions that score it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from envs.checked import as_outcome
from envs.event_loop import awaited
from envs.protocol import Observation
from envs.row_images import COLUMN, MARK
from envs.rows import Row
from envs.task_files import prompt_messages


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
        if isinstance(row["prompt"], str) and not (row.get(COLUMN) and MARK in row["prompt"]):
            return Observation(row["prompt"], images=row.get(COLUMN, ()))
        messages = prompt_messages(row)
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
