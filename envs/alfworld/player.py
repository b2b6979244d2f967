"""A log-linear ALFWorld player, which stands in for a language model when credit rules are screened.

It perceives what matters, such as whether a command names the task's object, but starts with almost no idea what to
do. So credit limits what it learns, and its capacity does not. An algorithm sees only what a real run would record.
"""

import re
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from envs.alfworld.expert import parse_task
from t2spo_ray.method.transitions import Numbers
from t2spo_ray.studies.players import LogLinear, View, hashes

IDLE = ("look", "help", "inventory", "examine", "close")
HABITS = {"untried": 1.5, "named": 1.5, "idle": -1.5}
"""The starting weights: prefer a new command, or one that names a thing of the task."""

Task = tuple[str, str, str]
"""Its type, its object and its destination."""
Stage = tuple[str | None, bool, bool]
"""What is in hand, whether that is treated, and whether an object is delivered."""


@dataclass
class _Progress:
    """What the player remembers of an episode."""

    task: Task
    held: str | None = None
    treated: set[str] = field(default_factory=set)
    delivered: set[str] = field(default_factory=set)
    tried: set[str] = field(default_factory=set)

    def stage(self) -> Stage:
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


class AlfWorldPlayer(LogLinear):
    """Each command has four binary features. Episodes must come one after another."""

    MINIBATCHES = 1
    BETAS = (0.5, 0.9)

    def __init__(self, lr: float, rng: np.random.Generator) -> None:
        super().__init__(lr, rng)
        self._weights[hashes(HABITS) % self.SIZE] = [*HABITS.values()]

    def _features(self, view: View) -> Numbers:
        if view.past:
            self._progress.note(view.past[-1][1])
        else:
            self._progress: _Progress = _Progress(parse_task(view.goal))
        task, stage, tried = self._progress.task, self._progress.stage(), self._progress.tried
        return np.array([_described(task, stage, _without_numbers(each), each in tried) for each in view.commands])


@lru_cache(1 << 16)
def _without_numbers(command: str) -> tuple[str, ...]:
    """A command's verb, and the kinds of the things that it names."""
    return command.split()[0], *re.findall(r"(\w+) \d+", command)


@lru_cache(1 << 18)
def _described(task: Task, stage: Stage, command: tuple[str, ...], is_tried: bool) -> Numbers:
    """The features of a command at this stage of this task."""
    verb, *kinds = command
    task_type, item, target = task
    hand, treated, _ = stage
    roles = [{target: "target", item: "item"}.get(kind, "other") for kind in kinds]
    novelty = "tried" if is_tried else "untried"
    habit = "idle" if verb in IDLE else "named" if {*roles} - {"other"} else novelty
    place = (verb, *kinds[-1:], hand, task_type if hand else item, treated)
    found = [habit, (verb, roles, stage, task_type), place, (verb, roles, hand, novelty)]
    return hashes(map(str, found)) % LogLinear.SIZE
