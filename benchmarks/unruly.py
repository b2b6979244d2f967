"""The example's hallway, with the faults of real environments. `benchmarks.chaos` trains on it.

Some tasks always misbehave. With `env.options.book`, any call may also fail once, and is noted in that folder.
"""

import enum
import itertools
import os
import random
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from envs import Observation, TransientError
from examples.hallway import Hallway

Move = enum.StrEnum("Move", ["left", "right", "take", "unlock"])
CHANCES = {"raises": 0.005, "disconnects": 0.01, "dies": 0.0005, "hangs": 0.0005}
"""By fault, its chance in a step."""
GENTLE = ("raises", "disconnects")
"""The faults of the warm start, which has no time limit and starts again when its process dies."""


class Unruly(Hallway):
    blocking, teaching = True, False

    def __init__(self, book: str = "", seed: int = 0) -> None:
        super().__init__()
        self.book = Path(book) if book else None
        self.rng = random.Random(f"{seed} {self._note('built')}")
        self._maybe_fail({"constructor": 0.1})

    def reset(self, task: str) -> Observation:
        self.task = task
        return super().reset(task)

    def step(self, action: str) -> Observation:
        self._maybe_fail({fault: CHANCES[fault] for fault in GENTLE} if self.teaching else CHANCES)
        if self.task.startswith("0-1"):
            raise TransientError("this task can never be played")
        if self.task.startswith("0-2") and action == "take":
            raise KeyError("this action always crashes")
        seen = super().step(action)
        extra = {"1-0": " and on" * 2000, "2-0": " <|end|>"}.get(self.task[:3], "")
        return replace(seen, text=seen.text + extra, actions=[*Move])

    def expert(self) -> str:
        self.teaching = True
        return super().expert()

    def close(self) -> None:
        self._maybe_fail({"close": 0.3})

    def _maybe_fail(self, chances: dict[str, float]) -> None:
        for fault, chance in chances.items() if self.book else ():
            if self.rng.random() < chance:
                self._note(fault)
                if fault == "dies":
                    os._exit(1)
                if fault == "hangs":
                    time.sleep(3600)
                if fault == "constructor":
                    sys.exit()
                raise ConnectionResetError if fault == "disconnects" else TransientError(fault)

    def _note(self, event: str) -> int:
        """Count an event in the book, from any process. Returns how often it happened before."""
        for number in itertools.count() if self.book else ():
            with suppress(FileExistsError):
                Path(self.book or "", f"{event}-{number}").mkdir(parents=True)
                return number
        return 0
