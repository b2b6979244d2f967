"""A log-linear ALFWorld player, which stands in for a language model when credit rules are screened.

It perceives what matters, such as whether a command names the task's object, but starts with almost no idea what to
do. So credit limits what it learns, and its capacity does not. An algorithm sees only what a real run would record.
"""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from envs.alfworld.expert import parse_task
from envs.alfworld.prompts import TASK_MARK
from envs.protocol import Observation, Turn
from t2spo_ray.types import Assignment, Floats

IDLE = ("look", "help", "inventory", "examine", "close")
HABITS = {"untried": 1.5, "named": 1.5, "idle": -1.5}
"""The starting weights: prefer a new command, or one that names a thing of the task."""
MAX_FEATURES = 1 << 16
MOMENTUM = 0.5
SCALE_DECAY = 0.9
SCALE_FLOOR = 0.05


@dataclass
class _Mind:
    """What the player remembers of an episode."""

    task: tuple[str, str, str]
    """Its type, its object and its destination."""
    held: str | None = None
    treated: set[str] = field(default_factory=set)
    delivered: set[str] = field(default_factory=set)
    tried: set[str] = field(default_factory=set)

    def stage(self) -> tuple[str | None, bool, bool]:
        """What is in hand, whether that is treated, and whether an object is delivered."""
        hand = self.held and ("item" if self.held.split()[0] == self.task[1] else "other")
        return hand, self.held in self.treated, bool(self.delivered)

    def note(self, action: str) -> None:
        self.tried.add(action)
        verb, *words = action.split()
        thing = " ".join(words[:2])
        if verb == "take":
            self.held = thing
            self.delivered.discard(thing)
        elif verb in ("move", "put"):
            self.held = None
            if (words[0], words[-2]) == self.task[1:]:
                self.delivered.add(thing)
        elif verb == self.task[0]:
            self.treated.add(thing)


class LogLinearPlayer:
    """A softmax over the admissible commands, each of which has four binary features."""

    _mind: _Mind
    _rng: np.random.Generator

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {habit: at for at, habit in enumerate(HABITS)}
        self._first_rows: dict[Hashable, int] = {}
        self._rows = np.zeros((1024, 4), np.int64)
        """The features of the commands met so far: a row for each while untried, and after it one once tried."""
        self._tables: dict[Hashable, dict[str, int]] = {}
        """By task and stage, each command's first row."""
        self._weights, self._momentum, self._square = np.zeros((3, MAX_FEATURES))
        self._weights[: len(HABITS)] = [*HABITS.values()]
        self._updates = 0
        self._choices: list[tuple[NDArray[np.int64], Floats]] = []
        """For each step since the last update: its commands' features, and the gradient of its log-probability."""

    def act(self, assignment: Assignment, past: Sequence[Turn], now: Observation) -> str:
        """The command to take. Episodes must come one after another, and held-out ones are not learned from."""
        if not past:
            self._mind = _Mind(parse_task(now.text.partition(TASK_MARK)[2].strip()))
            self._rng = np.random.default_rng(assignment.seed)
        action = self._choose(self._mind, now, assignment, self._rng)
        self._mind.note(action)
        return action

    def learn(self, advantage: Floats, lr: float) -> None:
        """One policy-gradient step on the episodes since the last. Like Adam, it ignores the advantages' scale."""
        features = np.concatenate([features for features, _ in self._choices])
        push = np.concatenate([value * slope for (_, slope), value in zip(self._choices, advantage, strict=True)])
        gradient = np.bincount(features.ravel(), np.repeat(push, features.shape[1]), MAX_FEATURES)
        self._choices = []
        self._updates += 1
        self._momentum += (1 - MOMENTUM) * (gradient - self._momentum)
        self._square += (1 - SCALE_DECAY) * (gradient**2 - self._square)
        scale = np.sqrt(self._square / (1 - SCALE_DECAY**self._updates))
        # The floor keeps the noise of a rare feature from being blown up.
        self._weights += lr * self._momentum / (scale + SCALE_FLOOR * scale.max() + 1e-12)

    def _choose(self, mind: _Mind, now: Observation, assignment: Assignment, rng: np.random.Generator) -> str:
        table = self._tables.setdefault((mind.task, mind.stage()), {})
        if not table.keys() >= {*now.actions}:
            table |= {command: self._add_rows(mind, command) for command in now.actions if command not in table}
        features = self._rows.take([table[command] + (command in mind.tried) for command in now.actions], axis=0)
        logits = self._weights.take(features).sum(axis=1) / max(assignment.temperature, 1e-6)
        chance = np.exp(logits - logits.max())
        chance /= chance.sum()
        pick = min(int(chance.cumsum().searchsorted(rng.random())), len(chance) - 1)
        if not assignment.held_out:
            self._choices.append((features, (np.arange(len(chance)) == pick) - chance))
        return now.actions[pick]

    def _add_rows(self, mind: _Mind, command: str) -> int:
        """Describe a command at this stage of this task, and return the number of its first row."""
        verb, kinds = _verb_and_kinds(command)
        stage = mind.stage()
        alike = (mind.task, stage, verb, kinds)
        if alike in self._first_rows:
            return self._first_rows[alike]
        task_type, item, target = mind.task
        hand, treated, _ = stage
        roles = tuple({target: "target", item: "item"}.get(kind, "other") for kind in kinds)
        place = (verb, *kinds[-1:], hand, task_type if hand else item, treated)
        first = self._first_rows.setdefault(alike, 2 * len(self._first_rows))
        if first == len(self._rows):
            self._rows = np.concatenate([self._rows, self._rows])
        for repeated, novelty in enumerate(("untried", "tried")):
            habit = "idle" if verb in IDLE else "named" if {*roles} - {"other"} else novelty
            found = [habit, (verb, roles, stage, task_type), place, (verb, roles, hand, novelty)]
            self._rows[first + repeated] = [self._numbers.setdefault(each, len(self._numbers)) for each in found]
        return first


@lru_cache(maxsize=1 << 16)
def _verb_and_kinds(command: str) -> tuple[str, tuple[str, ...]]:
    return command.split()[0], tuple(re.findall(r"(\w+) \d+", command))
