"""An environment with tools: answer a sum that is too long to do in the head.

t2spo train agent env.name=examples/calculator.py env.context=conversation env.reply=tools model.chat_template=hermes
"""

import random
import re
from collections.abc import Callable

from envs import Observation, ToolCall


class Calculator:
    def __init__(self, largest: int = 9999) -> None:
        self.largest = largest

    def tasks(self, split: str) -> list[str]:
        pairs = random.Random(0).sample(range(self.largest**2), min(1000, self.largest**2))
        sums = [f"{pair // self.largest + 1} + {pair % self.largest + 1}" for pair in pairs]
        return {"test": sums[: len(sums) // 16], "train": sums[len(sums) // 16 :]}[split]

    def reset(self, task: str) -> Observation:
        self.a, self.b = map(int, task.split(" + "))
        self.calls = 0
        return Observation(f"What is {task}?")

    def tools(self) -> list[Callable[..., object]]:
        return [self.add]

    def add(self, a: int, b: int) -> int:
        """Add two numbers."""
        self.calls += 1
        return a + b

    def step(self, action: str) -> Observation:
        """A reply with no tool call is the answer."""
        right = re.findall(r"\d+", action)[-1:] == [str(self.a + self.b)]
        return Observation("", reward=float(right), done=True, success=right, info={"calls": self.calls})

    def expert(self) -> str | ToolCall:
        """Optional: the best reply now, for a warm start."""
        return f"It is {self.a + self.b}." if self.calls else ToolCall("add", {"a": self.a, "b": self.b})
