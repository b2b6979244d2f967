"""Environments and agents that are one Python class: a user's own, or a bundled one."""

import hashlib
import inspect
import random
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from envs.bundled.prompts import Prompts
from envs.checked import CheckedAgent, CheckedEnv
from envs.contract import require_contract, takes_row_and_reply
from envs.event_loop import is_async, run_on_loop
from envs.prompter import Prompter
from envs.protocol import Agent, Env, HasPrompter, MayBlock, Observation, Playable, Teacher
from envs.spec import EnvSpec, reward_file
from envs.task_files import TaskFiles
from t2spo_ray.config import GENERATED, EnvConfig, split_file_name
from t2spo_ray.errors import ConfigError, T2spoError, UserCodeError
from t2spo_ray.packages import add_project

METHODS = ("reset", "step")
AGENT_METHODS = ("run",)
NOT_FOR_AGENTS = ("context", "reply", "system")


class ClassSpec(EnvSpec):
    """The spec of a class that has `METHODS` or `AGENT_METHODS`. `options` go to it besides `env.options`."""

    def __init__(self, config: EnvConfig, kind: type, options: Mapping[str, Any]) -> None:
        super().__init__(config)
        self._kind = kind
        require_contract(kind, Agent if self.is_agent else Playable)
        self._options = (
            config.options | ({} if config.data in (None, GENERATED) else {"data": config.data}) | {**options}
        )
        self._blocking = self.is_agent or is_async(kind) or (isinstance(kind, MayBlock) and kind.blocking is True)
        if config.tasks.given:
            self.task_files = TaskFiles(config.tasks, needs_prompts=bool(config.reward))
        elif _lacks(kind, ["tasks"]):
            raise ConfigError(f"{kind.__name__} in {config.name} has no method `tasks`. Add it, or set env.tasks.train")
        self.prompter_type = kind.prompter if isinstance(kind, HasPrompter) else Prompter
        if not (isinstance(self.prompter_type, type) and issubclass(self.prompter_type, Prompter)):
            raise ConfigError(
                f"{config.name}: `prompter` must be a subclass of envs.Prompter, not {self.prompter_type!r}"
            )

    @property
    def is_agent(self) -> bool:
        return bool(_lacks(self._kind, METHODS))

    @property
    def blocking(self) -> bool:
        return self._blocking

    def make(self) -> CheckedEnv | CheckedAgent:
        try:
            inspect.signature(self._kind).bind(**self._options)
        except TypeError as error:
            raise ConfigError(f"env.options and env.data do not fit {self._kind.__name__}: {error}") from None
        build = partial(self._kind, **self._options)
        with _blaming(self.config.name):
            inner = run_on_loop(build) if is_async(self._kind) else build()
        made = CheckedAgent(inner, self.task_files) if self.is_agent else CheckedEnv(inner, self.task_files)
        self._blocking = made.blocking  # which an object may set only when it is built
        return made

    def prompter(self, *, think: bool) -> Prompter:
        with _blaming(self.config.name):
            return super().prompter(think=think)

    def teacher(self, env: Env, first: Observation, rng: random.Random) -> Teacher:
        assert isinstance(env, CheckedEnv)
        if "expert" not in env.methods:
            return super().teacher(env, first, rng)
        return lambda past, now: env.expert()

    def facts(self) -> dict[str, object]:
        return {"class": self._kind.__name__}

    def checked_tasks(self, split: str) -> Sequence[str]:
        changed = [key for key in NOT_FOR_AGENTS if getattr(self.config, key) != EnvConfig.model_fields[key].default]
        if self.is_agent and changed:
            raise ConfigError(f"env.{changed[0]} has no effect on an agent, which writes its own messages. Remove it")
        with self.opened() as env, _blaming(self.config.name):
            tasks = env.tasks(split)
            if isinstance(env, CheckedEnv):
                self._try_reset(env, tasks[0])
                if self.config.reply == "tools":
                    env.tools()
        return tasks

    def _try_reset(self, env: CheckedEnv, task: str) -> None:
        try:
            env.reset(task)
        except KeyError as error:
            if self.task_files:
                source = getattr(self.config.tasks, task.partition(":")[0])
                error.add_note(f"The columns of {source} are {[*self.task_files.row(task)]}")
            raise


def spec_in_file(config: EnvConfig, source: bytes) -> EnvSpec:
    """The spec of what a user's file defines: an `EnvSpec`, or else an environment, or else an agent."""
    file, name = split_file_name(config.name)
    module = _run(source, file)
    own = [kind for kind in vars(module).values() if isinstance(kind, type) and kind.__module__ == module.__name__]
    listing = [kind for kind in own if not _lacks(kind, ["tasks"])] or own  # a helper class may have a `run` too
    fitting = (
        {kind.__name__: kind for kind in own if issubclass(kind, EnvSpec)}
        or {kind.__name__: kind for kind in listing if not _lacks(kind, METHODS)}
        or {kind.__name__: kind for kind in listing if not _lacks(kind, AGENT_METHODS)}
    )
    if not name and len(fitting) != 1:
        raise ConfigError(
            f"{file} defines {len(fitting)} classes with the methods {', '.join(METHODS)}, or for an agent "
            f"run. Define one, or name it: env.name={file}:{next(iter(fitting), 'MyEnv')}"
        )
    kind = getattr(module, name, None) if name else fitting.popitem()[1]
    if not isinstance(kind, type):
        raise ConfigError(f"{file} has no class {name}. It has: {', '.join(fitting) or 'none that fits'}")
    if issubclass(kind, EnvSpec):
        if config.tasks.given:
            raise ConfigError(f"{kind.__name__} is an EnvSpec, which lists its own tasks. Remove env.tasks")
        with _blaming(file):
            return kind(config)
    if _lacks(kind, AGENT_METHODS) and _lacks(kind, METHODS):
        raise ConfigError(f"{name} in {file} lacks the methods: {', '.join(_lacks(kind, METHODS))}")
    return ClassSpec(config, kind, {})


def spec_of_reward(config: EnvConfig, sources: Mapping[str, bytes]) -> EnvSpec:
    """The spec of the task files' prompts, with the reward functions in a user's files."""
    rewards = dict(_reward(each, sources[reward_file(number)]) for number, each in enumerate(config.rewards))
    return ClassSpec(config, Prompts, {"rewards": rewards, "weights": config.reward_weights or [1.0] * len(rewards)})


def _reward(setting: str, source: bytes) -> tuple[str, Any]:
    file, name = split_file_name(setting)
    reward: Any = getattr(_run(source, file), name, None)
    if not (callable(reward) and takes_row_and_reply(reward)):
        raise ConfigError(
            f"env.reward: {file} has no function {name}(row, reply), which gets a task's row as a dict and one reply. "
            "If yours takes these, name them so. Else wrap it, as in: "
            f'def scored(row, reply): return {name}(reply, row["answer"])'
        )
    return name, reward


def _lacks(kind: type, methods: Sequence[str]) -> list[str]:
    return [method for method in methods if not callable(getattr(kind, method, None))]


@cache
def _run(source: bytes, file: str) -> ModuleType:
    """The file as a module, run once in a process. It can import from its own folder and from the working folder."""
    path = Path(file).expanduser().absolute()
    module = ModuleType(f"t2spo_env_{hashlib.sha256(source).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    add_project(path.parent)
    add_project(Path.cwd())
    with _blaming(file):
        exec(compile(source, path, "exec"), vars(module))
    return module


@contextmanager
def _blaming(file: str) -> Iterator[None]:
    try:
        yield
    except T2spoError:
        raise
    except (Exception, SystemExit) as error:
        lines = traceback.format_exception(error.with_traceback(_past_ours(error.__traceback__)))
        raise UserCodeError(f"the environment in {file} raised an error:\n{''.join(lines).rstrip()}") from error


def _past_ours(trace: TracebackType | None) -> TracebackType | None:
    while trace and trace.tb_frame.f_globals["__name__"] in (__name__, "envs.checked", "contextlib"):
        trace = trace.tb_next
    return trace
