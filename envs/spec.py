"""The description of an environment that a run works from."""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import closing

from envs.prompter import Prompter
from envs.protocol import Env, Observation, Teacher
from t2spo_ray.config import EnvConfig


class EnvSpec(ABC):
    """A factory of one kind of environment, with its prompter and its scripted teacher.

    The driver makes it and sends it to the actors, so it holds nothing that belongs to one process.
    """

    prompter_type: type[Prompter] = Prompter

    def __init__(self, config: EnvConfig) -> None:
        self.config = config

    @abstractmethod
    def make(self) -> Env:
        """A new environment."""

    @abstractmethod
    def teacher(self, env: Env, first: Observation, rng: random.Random) -> Teacher:
        """The script that plays the episode which `env` has just begun."""

    @abstractmethod
    def facts(self) -> dict[str, object]:
        """What was played, for the run's manifest and its first lines."""

    def prompter(self, *, think: bool) -> Prompter:
        """The prompter. `think` asks the policy to reason before it acts."""
        return self.prompter_type(self.config.prompt, self.config.window, think=think)

    def checked_tasks(self, split: str) -> Sequence[str]:
        """A split's tasks, after checking their data: a fault must show here, and not in round 90."""
        with closing(self.make()) as env:
            return env.tasks(split)

    def task_type(self, task: str) -> str:
        """A task's type, for success by type. Empty if tasks have none."""
        return ""

    def warnings(self, train: Sequence[str], held_out: Sequence[str]) -> list[str]:
        """What a user should know about these splits, such as an overlap."""
        return []
