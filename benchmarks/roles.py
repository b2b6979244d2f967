"""The language-model testbed: generated ALFWorld games whose object is always "prize" and whose destination "stand".

A tiny model cannot learn in minutes to match a task's noun to an object, which would hide any difference between
credit rules. The warm start's teacher mostly follows habits, and only sometimes a plan, so there is much left to learn.
"""

import random
import re
from collections.abc import Sequence

from envs import Observation, Turn
from envs.alfworld import AlfWorld
from envs.alfworld.expert import Expert, parse_task
from envs.alfworld.player import IDLE
from envs.alfworld.prompts import TASK_MARK, AlfWorldPrompter
from t2spo_ray.config import GeneratorConfig


class RolesPrompter(AlfWorldPrompter):
    """A short prompt that lists the places not yet visited, which the policy could not otherwise know."""

    def prompt(self, past: Sequence[Turn], now: Observation) -> str:
        tried, task = {turn.action for turn in past}, self.task(past[0].observation if past else now.text)
        new = [each.removeprefix("go to ") for each in now.actions if each.startswith("go to ") and each not in tried]
        done = [" ".join(deed.split()[:3]) for deed in self.deeds(past, now)[-3:]]
        places = " ".join(new).replace(" 1", "")
        return f"{task} Done: {', '.join(done)}. New: {places}. {self.scene(now.text) if past else ''}"


class Roles:
    """The games, renamed. `skill` is how often the teacher follows the expert's plan, and `games` picks the set."""

    prompter = RolesPrompter
    _planner: Expert | None

    def __init__(self, receptacles: int = 6, objects: int = 3, skill: float = 0.3, games: int = 0) -> None:
        rooms = GeneratorConfig(seed=games, receptacles=receptacles, objects=objects, train_games=600, eval_games=120)
        self._games, self._rng, self._skill = AlfWorld("generated", generator=rooms), random.Random(0), skill

    def tasks(self, split: str) -> Sequence[str]:
        return self._games.tasks(split)

    def reset(self, task: str) -> Observation:
        first = self._games.reset(task)
        self._first, self._planner = first, None
        _, item, target = parse_task(first.text.partition(TASK_MARK)[2].strip())
        self._roles = {item: "prize"} | ({} if target == "desklamp" else {target: "stand"})
        self._names = re.compile(rf"\b({'|'.join(self._roles)})\b")
        return self._renamed(first)

    def step(self, action: str) -> Observation:
        return self._renamed(self._games.step(self._commands.get(action, action)))

    def expert(self) -> str:
        self._planner = self._planner or Expert(self._first, self._rng)
        planned = self._planner.act(self._now)
        if self._rng.random() < self._skill:
            return self._rename(planned)
        weights = [
            0.1 if each.startswith(IDLE) else 4 if re.search("prize|stand", each) else 1 for each in self._commands
        ]
        return self._rng.choices([*self._commands], weights)[0]

    def _rename(self, text: str) -> str:
        return self._names.sub(lambda name: self._roles[name[0]], text)

    def _renamed(self, now: Observation) -> Observation:
        self._now, self._commands = now, {self._rename(action): action for action in now.actions}
        return Observation(self._rename(now.text), [*self._commands], now.reward, now.done, now.success)
