"""The description of an environment that a run works from."""

import logging
import random
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from types import MappingProxyType

from jinja2 import Environment, TemplateSyntaxError, meta

from envs.prompter import Prompter
from envs.protocol import Env, Observation, Teacher
from envs.task_files import TaskFiles
from t2spo_ray.config import EnvConfig, names_a_file, split_file_name
from t2spo_ray.errors import ConfigError
from t2spo_ray.text import loggable

logger = logging.getLogger(__name__)

ENV_FILE = "env.py"
PROMPT_FILE = "prompt.jinja"


class EnvSpec(ABC):
    """A factory of one kind of environment, with its prompter and its scripted teacher.

    `env.name=FILE.py` may name a subclass. Each process of a run makes its own, from the config.
    """

    prompter_type: type[Prompter] = Prompter
    sources: Mapping[str, bytes] = MappingProxyType({})
    """The user's files that it was made from, by their names in a run folder."""
    task_files: TaskFiles | None = None

    def __init__(self, config: EnvConfig) -> None:
        self.config = config

    @property
    def members(self) -> Mapping[str, "EnvSpec"]:
        """The environments of a mix, by name. Any other spec is its own one member, with an empty name."""
        return {"": self}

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

    def teacher(self, env: Env, first: Observation, rng: random.Random) -> Teacher:
        """The script that plays the episode which `env` has just begun, for a warm start."""
        raise ConfigError(
            f"a warm start needs demonstrations, and {self.config.name} has no `expert` method or teacher. Add one, "
            "or set warmstart.data, or set warmstart.mistakes=1 to imitate random actions, or set warmstart.steps=0 "
            "and name a pretrained model in model.name"
        )

    def facts(self) -> dict[str, object]:
        """What was played, for the run's manifest and its first lines."""
        return {}

    def prompter(self, *, think: bool) -> Prompter:
        """The prompter. `think` asks the policy to reason before it acts."""
        template = self.sources.get(PROMPT_FILE)
        prompter = self.prompter_type(
            self.config.prompt if template is None else "full", self.config.window, think=think
        )
        prompter.tags = self.config.reply == "tags"
        if template is not None:
            prompter.use_template(template.decode())
        return prompter

    @contextmanager
    def opened(self) -> Iterator[Env]:
        """A context with a new environment. An error in closing it is only logged, as it is during training."""
        with chdir(Path.cwd()):  # the config's relative paths must hold after it has changed the folder
            env = self.make()
            try:
                yield env
            finally:
                try:
                    env.close()
                except (Exception, SystemExit) as error:
                    logger.warning("closing an environment failed with %s", loggable(repr(error)))

    def checked_tasks(self, split: str) -> Sequence[str]:
        """A split's tasks, after checking their data: a fault must show here, and not in round 90."""
        with self.opened() as env:
            return env.tasks(split)

    def task_type(self, task: str) -> str:
        """A task's type, for success by type. Empty if tasks have none."""
        return str(self.task_files.row(task).get("task_type") or "") if self.task_files else ""

    def duplicates(self, train: Sequence[str], held_out: Sequence[str]) -> set[str]:
        """The training tasks that are held-out ones under another id."""
        return self.task_files.with_same_prompts(train, held_out) if self.task_files else set()

    def warnings(self, train: Sequence[str], held_out: Sequence[str]) -> list[str]:
        """What a user should know about these splits, such as an overlap."""
        return []


def reward_file(number: int) -> str:
    """The name in a run folder of the file with one of `env.reward`'s functions."""
    return f"reward{number + 1 if number else ''}.py"


def read_sources(config: EnvConfig) -> dict[str, bytes]:
    """The content of the user's files that a config names, by their names in a run folder."""
    sources = {}
    if names_a_file(config.name):
        sources[ENV_FILE] = _read_code("env.name", config.name)
    for number, reward in enumerate(config.rewards):
        sources[reward_file(number)] = _read_code("env.reward", reward)
    if config.prompt.endswith(".jinja"):
        sources[PROMPT_FILE] = _read_prompt(config.prompt).encode()
    return sources


def _read_code(key: str, name: str) -> bytes:
    file = Path(split_file_name(name)[0]).expanduser()
    try:
        return file.read_bytes()
    except OSError as error:
        raise ConfigError(f"{key}: cannot read {file.absolute()}: {error.strerror}") from error


def _read_prompt(name: str) -> str:
    try:
        source = Path(name).expanduser().read_text(encoding="utf-8-sig")
        variables = meta.find_undeclared_variables(Environment().parse(source))
    except TemplateSyntaxError as error:
        raise ConfigError(f"env.prompt: {name}, line {error.lineno}: {error.message}") from error
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"env.prompt: cannot read {Path(name).absolute()} as UTF-8 text: {error}") from error
    single = re.search(r"(?<!\{)\{ *(task|observation|actions|recent|deeds) *\}(?!\})", source)
    if single:
        raise ConfigError(f"env.prompt: {name} has {single[0]}, which stays as it is. Write {{{{ {single[1]} }}}}")
    if "observation" not in variables:
        raise ConfigError(f"env.prompt: {name} never shows the policy what it observes. Add {{{{ observation }}}}")
    return source
