"""An environment in one file: fetch the key, then walk to the door and unlock it.

t2spo play examples/hallway.py
t2spo train quickstart env.name=examples/hallway.py
"""

import itertools
import random

from envs import Observation


class Hallway:
    def __init__(self, rooms: int = 6) -> None:  # set by env.options.rooms
        self.rooms = rooms

    def tasks(self, split: str) -> list[str]:
        """An id gives the rooms of the start, the key and the door."""
        ids = ["-".join(map(str, rooms)) for rooms in itertools.permutations(range(self.rooms), 3)]
        random.Random(0).shuffle(ids)
        return {"test": ids[: len(ids) // 4], "train": ids[len(ids) // 4 :]}[split]

    def reset(self, task: str) -> Observation:
        self.here, self.key, self.door = map(int, task.split("-"))
        self.has_key = False
        return self._look("Take the key and unlock the door. ")

    def step(self, action: str) -> Observation:
        if action == "unlock" and self.here == self.door:
            text = "The door opens." if self.has_key else "With no key, you break the lock."
            return Observation(text, reward=float(self.has_key), done=True, success=self.has_key)
        self.has_key |= action == "take" and self.here == self.key
        self.here = min(max(self.here + {"left": -1, "right": 1}.get(action, 0), 0), self.rooms - 1)
        return self._look()

    def expert(self) -> str:
        """Optional: the best action now. A warm start imitates it."""
        target, deed = (self.door, "unlock") if self.has_key else (self.key, "take")
        return deed if self.here == target else "left" if target < self.here else "right"

    def _look(self, opening: str = "") -> Observation:
        key = "with you" if self.has_key else self._way_to(self.key)
        text = f"{opening}The key is {key}. The door is {self._way_to(self.door)}."
        return Observation(text, actions=["left", "right", "take", "unlock"])

    def _way_to(self, room: int) -> str:
        return (
            f"{abs(room - self.here)} to the {'left' if room < self.here else 'right'}" if room != self.here else "here"
        )
