"""The description of an environment that a run works from."""

import logging
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from jinja2 import Template, TemplateSyntaxError

from envs.prompter import Prompter
from envs.protocol import Env, Observation, Teacher
from t2spo_ray.config import EnvConfig
from t2spo_ray.errors import ConfigError

logger = logging.getLogger(__name__)


class EnvSpec(ABC):
    """A factory of one kind of environment, with its prompter and its scripted teacher.

    The driver makes it and sends it to the actors, so it holds nothing that belongs to one process.
    """

    prompter_type: type[Prompter] = Prompter

    def __init__(self, config: EnvConfig) -> None:
        self.config = config
        self.prompt_source = _read_prompt(config.prompt) if config.prompt.endswith(".jinja") else None
        """The text of a user's `env.prompt`, which travels with the spec."""

    @property
    def is_agent(self) -> bool:
        """Whether `make` gives an agent, which calls the policy itself."""
        return False

    @property
    def blocking(self) -> bool:
        """Whether an environment must be built on the thread that will call it."""
        return False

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
        return self._make_prompter(self.prompter_type, think)

    @contextmanager
    def opened(self) -> Iterator[Env]:
        """A context with a new environment. An error in closing it is only logged, as it is during training."""
        env = self.make()
        try:
            yield env
        finally:
            try:
                env.close()
            except (Exception, SystemExit) as error:
                logger.warning("closing an environment failed with %r", error)

    def checked_tasks(self, split: str) -> Sequence[str]:
        """A split's tasks, after checking their data: a fault must show here, and not in round 90."""
        with self.opened() as env:
            return env.tasks(split)

    def task_type(self, task: str) -> str:
        """A task's type, for success by type. Empty if tasks have none."""
        return ""

    def warnings(self, train: Sequence[str], held_out: Sequence[str]) -> list[str]:
        """What a user should know about these splits, such as an overlap."""
        return []

    def _make_prompter(self, kind: type[Prompter], think: bool) -> Prompter:
        prompter = kind(self.config.prompt if self.prompt_source is None else "full", self.config.window, think=think)
        prompter.tags = self.config.reply == "tags"
        if self.prompt_source is not None:
            prompter.use_template(self.prompt_source)
        return prompter


def _read_prompt(name: str) -> str:
    try:
        Template(source := Path(name).expanduser().read_text(encoding="utf-8-sig"))
    except TemplateSyntaxError as error:
        raise ConfigError(f"env.prompt: {name}, line {error.lineno}: {error.message}") from error
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"env.prompt: cannot read {Path(name).absolute()} as UTF-8 text: {error}") from error
    return source
