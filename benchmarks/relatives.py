"""A task of three tool calls: follow two relations from a person, and greet whoever that is."""

import itertools
import random
from collections.abc import Callable
from typing import Literal

from envs import Observation, ToolCall

NAMES = ["Ann", "Bob", "Dan", "Eve", "Jim", "Joe", "Kim", "Lee", "Max", "Sam", "Tom", "Ben"]
RELATIONS = ("boss", "friend", "son")


class Relatives:
    """`demonstrator` is who plays for a warm start: one that guesses relations, knows them, or mistakes one."""

    def __init__(self, demonstrator: Literal["guessing", "right", "flawed"] = "guessing") -> None:
        self.demonstrator = demonstrator

    def tasks(self, split: str) -> list[str]:
        return [" ".join(each) for each in itertools.product(NAMES, RELATIONS, RELATIONS, map(str, range(50)))]

    def reset(self, task: str) -> Observation:
        self.last, first, second, _ = task.split()
        self.rng = random.Random(task)
        self.people = {name: dict(zip(RELATIONS, self.rng.sample(NAMES, 3), strict=True)) for name in NAMES}
        self.wanted = self.people[self.people[self.last][first]][second]
        self.to_ask = ["friend" if (self.demonstrator, first) == ("flawed", "son") else first, second]
        return Observation(f"Greet {self.last}'s {first}'s {second}.", success=False)

    def tools(self) -> list[Callable[..., object]]:
        return [self.find, self.greet]

    def find(self, name: str, relation: str) -> str:
        self.last = self.people.get(name, {}).get(relation, "nobody")
        self.to_ask = self.to_ask[1:]
        return self.last

    def greet(self, name: str) -> Observation:
        return Observation("", reward=float(name == self.wanted), done=True, success=name == self.wanted)

    def step(self, action: str) -> Observation:
        return Observation("", done=True, success=False)

    def expert(self) -> ToolCall:
        if not self.to_ask:
            return ToolCall("greet", {"name": self.last})
        relation = self.rng.choice(RELATIONS) if self.demonstrator == "guessing" else self.to_ask[0]
        return ToolCall("find", {"name": self.last, "relation": relation})
