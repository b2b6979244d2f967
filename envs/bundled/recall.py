"""A conversation that a small pretrained model can learn on a laptop: read a note, then answer questions about it."""

import random
import string

from envs.protocol import Observation
from t2spo_ray.errors import ConfigError

FACTS = {
    "lives in {}": ("Where does {} live?", "Oslo Paris Rome Lima Cairo Tokyo Delhi Berlin Madrid Sydney Dublin Boston"),
    "plays {}": ("What does {} play?", "chess tennis golf soccer piano violin hockey poker rugby guitar cricket drums"),
    "likes {}": ("What does {} like?", "tea rice apples cheese honey soup grapes bread coffee pasta lemons cake"),
    "has a {}": ("What pet does {} have?", "dog cat horse rabbit parrot turtle goat duck mouse snake pony frog"),
}
NAMES = "Anna Omar Mei Ivan Sara Luis Nina Tom Priya Ben Zoe Ken"
SPLITS = {
    "test": (range(96), slice(0, 3)),
    "valid": (range(96, 192), slice(3, 5)),
    "train": (range(192, 10_000), slice(5, None)),
}
"""By split, its seeds and its part of each list of words. No name or answer is in two splits."""


class Recall:
    """Each answer must be the one word from the note. It earns a share of the reward; a wrong one ends the episode."""

    def __init__(self, questions: int = 3) -> None:
        if questions not in range(1, len(FACTS) + 1):
            raise ConfigError(f"env.options.questions must be from 1 to {len(FACTS)}")
        self._count = questions

    def tasks(self, split: str) -> list[str]:
        if split not in SPLITS:
            raise ConfigError(f"There is no split {split!r}. Choose one of: {', '.join(SPLITS)}.")
        return [f"{split}-{seed}" for seed in SPLITS[split][0]]

    def reset(self, task: str) -> Observation:
        rng = random.Random(task)
        part = SPLITS[task.partition("-")[0]][1]
        name = rng.choice(NAMES.split()[part])
        answers = {fact: rng.choice(FACTS[fact][1].split()[part]) for fact in rng.sample([*FACTS], len(FACTS))}
        self._left = [(FACTS[fact][0].format(name), answers[fact]) for fact in rng.sample([*FACTS], self._count)]
        *first, last = (fact.format(answer) for fact, answer in answers.items())
        return Observation(f"{name} {', '.join(first)} and {last}.\n{self._question()}")

    def step(self, action: str) -> Observation:
        if action.strip(string.whitespace + ".").lower() != self._left[0][1].lower():
            return Observation("Wrong.", done=True, success=False)
        del self._left[0]
        won = not self._left
        return Observation("Right." if won else self._question(), reward=1 / self._count, done=won, success=won)

    def expert(self) -> str:
        return self._left[0][1]

    def _question(self) -> str:
        return f"{self._left[0][0]} Answer in one word."
