"""A task of several steps that is only in its pictures: walk the red square around the water to the green one."""

from PIL import Image

from envs import Observation

SIZE = 3
CELL = 170
WATER = [(1, 0), (1, 1)]
GOAL = (2, 0)
MOVES = {"up": (0, -1), "down": (0, 1), "left": (-1, 0), "right": (1, 0)}


class Pixels:
    def tasks(self, split: str) -> list[str]:
        """An id has the start's column and row, which is two to six moves from the goal, and a number."""
        return [f"{start} {number}" for start in ("0 0", "0 1", "0 2", "1 2", "2 2") for number in range(4)]

    def reset(self, task: str) -> Observation:
        x, y, _ = map(int, task.split())
        self.here = (x, y)
        return self._look()

    def step(self, action: str) -> Observation:
        x, y = (min(max(at + by, 0), SIZE - 1) for at, by in zip(self.here, MOVES.get(action, (0, 0)), strict=True))
        self.here = (x, y)
        if self.here in (GOAL, *WATER):
            return Observation("", reward=float(self.here == GOAL), done=True, success=self.here == GOAL)
        return self._look()

    def _look(self) -> Observation:
        grid = Image.new("RGB", (SIZE, SIZE), "white")
        for place, colour in {**dict.fromkeys(WATER, (0, 0, 255)), GOAL: (0, 160, 0), self.here: (255, 0, 0)}.items():
            grid.putpixel(place, colour)
        picture = grid.resize((SIZE * CELL, SIZE * CELL), Image.Resampling.NEAREST)
        return Observation("Move red.", actions=[*MOVES], images=[picture], success=False)
