"""A task of three tool calls: follow three relations from a person, in their order."""

import itertools
import random
from collections.abc import Callable
from typing import Literal

from envs import Observation, ToolCall

NAMES = ["Ann", "Bob", "Dan", "Eve", "Jim", "Joe", "Kim", "Lee", "Max", "Sam", "Tom", "Ben"]
RELATIONS = ("boss", "son")


class Relatives:
    """`demonstrator` is who plays for a warm start: one that guesses, knows, or is sometimes wrong."""

    def __init__(self, demonstrator: Literal["guessing", "right", "flawed"] = "guessing") -> None:
        self.demonstrator = demonstrator

    def tasks(self, split: str) -> list[str]:
        return [" ".join(each) for each in itertools.product(NAMES, RELATIONS, RELATIONS, RELATIONS, "0123")]

    def reset(self, task: str) -> Observation:
        name, *self.wanted, _ = task.split()
        self.rng = random.Random(task)
        self.asked: list[str] = []
        return Observation("Find " + "'s ".join([name, *self.wanted]) + ".", success=False)

    def tools(self) -> list[Callable[..., object]]:
        return [self.boss, self.son]

    def boss(self) -> Observation:
        return self._follow("boss")

    def son(self) -> Observation:
        return self._follow("son")

    def step(self, action: str) -> Observation:
        return Observation("", done=True, success=False)

    def expert(self) -> ToolCall:
        if self.demonstrator == "guessing":
            return ToolCall(self.rng.choice(RELATIONS))
        is_wrong = self.demonstrator == "flawed" and self.asked == ["son", "son"]
        return ToolCall(RELATIONS[RELATIONS.index(self.wanted[len(self.asked)]) - is_wrong])

    def _follow(self, relation: str) -> Observation:
        self.asked.append(relation)
        found = self.asked == self.wanted
        return Observation(self.rng.choice(NAMES), reward=float(found), done=len(self.asked) == 3, success=found)
