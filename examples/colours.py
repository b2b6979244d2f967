"""A question whose answer is only in the picture: t2spo train examples/colours.yaml"""

import random

from PIL import Image, ImageDraw

from envs import Observation

NAMES = {"R": "red", "B": "blue", "G": "green", "Y": "yellow"}


class Colours:
    def tasks(self, split: str) -> list[str]:
        return [f"{split} {number}" for number in range(100 if split == "test" else 1000)]

    def reset(self, task: str) -> Observation:
        rng = random.Random(task)
        self.answer = rng.choice([*NAMES])
        picture = Image.new("RGB", (128, 128), "white")
        centre = rng.randint(32, 96), rng.randint(32, 96)
        ImageDraw.Draw(picture).circle(centre, rng.randint(16, 32), NAMES[self.answer])
        return Observation("What colour is it? One letter.", actions=[*NAMES], images=[picture])

    def step(self, action: str) -> Observation:
        return Observation("", reward=float(action == self.answer), done=True, success=action == self.answer)
