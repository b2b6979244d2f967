"""A question whose answer is only in the picture: t2spo train examples/colours.yaml"""

import random

from PIL import Image, ImageDraw

from envs import Observation


class Colours:
    def tasks(self, split: str) -> list[str]:
        return [f"{split} {number}" for number in range(100 if split == "test" else 1000)]

    def reset(self, task: str) -> Observation:
        rng, colours = random.Random(task), ["red", "blue", "green", "yellow"]
        self.answer = rng.choice(colours)
        picture = Image.new("RGB", (192, 192), "white")
        ImageDraw.Draw(picture).circle((rng.randint(64, 128), rng.randint(64, 128)), rng.randint(40, 64), self.answer)
        return Observation("Answer.", actions=colours, images=[picture])

    def step(self, action: str) -> Observation:
        return Observation("", reward=float(action == self.answer), done=True, success=action == self.answer)
