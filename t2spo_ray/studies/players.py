"""Two small players that know no game. They stand in for a language model when algorithms are screened.

Both choose among the admissible commands, and learn by policy gradient. They differ in kind, since a rule that suits
one learner may not suit another.
"""

import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from t2spo_ray.method.transitions import Numbers
from t2spo_ray.types import Floats

EPS = 0.05
"""Adam's epsilon, as a share of the largest gradient. With a tiny one, a rare feature's noise would move it most."""


@dataclass(frozen=True)
class View:
    """What a player knows at a step."""

    goal: str
    text: str
    commands: Sequence[str]
    past: Sequence[tuple[str, str]]
    """Each earlier step's text and command."""


class Player(ABC):
    """A softmax over the commands, trained with Adam. A subclass scores them from hashed features."""

    USUAL_RATE: float
    MINIBATCHES = 4
    BETAS = (0.5, 0.95)

    def __init__(self, weights: np.ndarray, lr: float, rng: np.random.Generator) -> None:
        self._weights = weights
        self._lr = lr
        self._rng = rng
        self._mean, self._square = np.zeros((2, *weights.shape), weights.dtype)
        self._updates = 0
        self._choices: list[tuple[Any, int]] = []

    def act(self, view: View, temperature: float, *, learning: bool) -> str:
        """A sampled command. With `learning`, the choice is kept for `learn`."""
        features = self._features(view)
        pick = int(np.argmax(self._logits(features) + temperature * self._rng.gumbel(size=len(view.commands))))
        if learning:
            self._choices.append((features, pick))
        return view.commands[pick]

    def learn(self, advantages: Floats) -> None:
        """One pass over the kept choices, in a few mini-batches."""
        for part in np.array_split(self._rng.permutation(len(advantages)), self.MINIBATCHES):
            gradient = np.zeros_like(self._weights)
            for at in part[advantages[part] != 0]:
                features, pick = self._choices[at]
                logits = self._logits(features)
                chances = np.exp(logits - logits.max())
                slopes = (np.arange(len(logits)) == pick) - chances / chances.sum()
                self._add_gradient(gradient, features, advantages[at] * slopes)
            self._step(gradient / max(len(part), 1))
        self._choices = []

    def _step(self, gradient: Floats) -> None:
        self._updates += 1
        self._mean += (1 - self.BETAS[0]) * (gradient - self._mean)
        self._square += (1 - self.BETAS[1]) * (gradient**2 - self._square)
        scale = np.sqrt(self._square / (1 - self.BETAS[1] ** self._updates))
        self._weights += self._lr * self._mean / (scale + (EPS * scale.max() or 1))

    @abstractmethod
    def _features(self, view: View) -> Any: ...

    @abstractmethod
    def _logits(self, features: Any) -> Floats: ...

    @abstractmethod
    def _add_gradient(self, gradient: Floats, features: Any, slopes: Floats) -> None:
        """Add the gradient of `slopes @ logits`."""


class LogLinear(Player):
    """A weight for each pair of a clause in sight and a command, and for a few habits such as repeating itself."""

    USUAL_RATE = 0.04
    SIZE = 1 << 16

    def __init__(self, lr: float, rng: np.random.Generator) -> None:
        super().__init__(np.zeros(self.SIZE, np.float32), lr, rng)

    def _features(self, view: View) -> Numbers:
        commands = hashes(_generalized(each, view.goal) for each in view.commands)
        pairs = _clause_hashes(view.text, view.goal) * 1_000_003 + commands[:, None] * 31
        return np.hstack([pairs, [hashes(habits) for habits in _habits(view)]]) % self.SIZE

    def _logits(self, features: Numbers) -> Floats:
        return self._weights[features].sum(axis=1)

    def _add_gradient(self, gradient: Floats, features: Numbers, slopes: Floats) -> None:
        np.add.at(gradient, features.ravel(), slopes.astype(gradient.dtype).repeat(features.shape[1]))


class Network(Player):
    """`logit = tanh(state) . command`, where both are sums of embeddings: of word triples, and of words and habits."""

    USUAL_RATE = 0.02
    SIZE = 1 << 11
    WIDTH = 32

    def __init__(self, lr: float, rng: np.random.Generator) -> None:
        weights = np.zeros((2, self.SIZE, self.WIDTH), np.float32)
        weights[0] = rng.normal(size=weights[0].shape)
        super().__init__(weights, lr, rng)

    def _features(self, view: View) -> tuple[Numbers, Numbers]:
        last = hashes(["after " + command for _, command in view.past[-1:]])
        state = np.concatenate([_triple_hashes(view.text, view.goal), last])
        words = [(each.split() or [""], _generalized(each, view.goal)) for each in view.commands]
        commands = [
            hashes([own[0], own[-1], whole, *habits]) for (own, whole), habits in zip(words, _habits(view), strict=True)
        ]
        return state % self.SIZE, np.array(commands) % self.SIZE

    def _logits(self, features: tuple[Numbers, Numbers]) -> Floats:
        state, commands = self._towers(features)
        return commands @ state

    def _add_gradient(self, gradient: Floats, features: tuple[Numbers, Numbers], slopes: Floats) -> None:
        state, commands = self._towers(features)
        gradient[0, features[0]] += slopes @ commands * (1 - state**2) / np.sqrt(len(features[0]))
        np.add.at(
            gradient[1], features[1], (slopes[:, None] * state / np.sqrt(self.WIDTH)).astype(gradient.dtype)[:, None]
        )

    def _towers(self, features: tuple[Numbers, Numbers]) -> tuple[Floats, Floats]:
        state = np.tanh(self._weights[0, features[0]].sum(axis=0) / np.sqrt(len(features[0])))
        return state, self._weights[1, features[1]].sum(axis=1) / np.sqrt(self.WIDTH)


PLAYERS: dict[str, type[LogLinear | Network]] = {"log-linear": LogLinear, "network": Network}


def _habits(view: View) -> list[tuple[str, str, str]]:
    """For each command: whether it was tried before, here or anywhere; whether it is in sight; and what it follows."""
    tried = {command for _, command in view.past}
    here = {command for text, command in view.past if text == view.text}
    last = _parts(view.past[-1][1])[0] if view.past else ""
    found = []
    for command in view.commands:
        verb, rest = _parts(command)
        found.append(
            (f"{verb} {command in tried} {command in here}", f"{verb} seen {rest in view.text}", f"{verb} after {last}")
        )
    return found


@lru_cache(1 << 14)
def _parts(command: str) -> tuple[str, str]:
    """A command's first word and the rest, as in `go north` or `click[red]`."""
    verb, _, rest = command.replace("[", " ").rstrip("]").partition(" ")
    return verb, rest


@lru_cache(1 << 14)
def _generalized(text: str, goal: str) -> str:
    """The text with `*` for the goal's words, so that what is learned on one task holds for others."""
    named = {*re.findall(r"\w+", goal.lower())}
    return re.sub(r"\w+", lambda word: "*" if word[0] in named else word[0], text.lower())


@lru_cache(1 << 14)
def _clause_hashes(text: str, goal: str) -> Numbers:
    clauses = [each.strip() for each in re.split(r"[.,\n]", _generalized(text, goal))]
    return np.unique(hashes(["", *clauses, *(re.sub(r"\d+", "", each) for each in clauses)]))


@lru_cache(1 << 14)
def _triple_hashes(text: str, goal: str) -> Numbers:
    words = re.findall(r"\w+|[*.]", _generalized(text, goal))
    return np.unique(hashes(["", *(" ".join(words[at : at + 3]) for at in range(len(words)))]))


def hashes(texts: Iterable[str]) -> Numbers:
    """A number for each text, which is the same in every process."""
    return np.array([zlib.crc32(text.encode()) for text in texts], np.int64)
