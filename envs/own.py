"""Environments and agents that are one Python class: a user's own, or a bundled one."""

import hashlib
import inspect
import random
import sys
import traceback
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from envs.checked import CheckedAgent, CheckedEnv
from envs.event_loop import is_async, run_on_loop
from envs.prompter import Prompter
from envs.protocol import Env, Observation, Teacher
from envs.spec import EnvSpec
from t2spo_ray.config import GENERATED, EnvConfig, split_file_name
from t2spo_ray.errors import ConfigError, T2spoError, UserCodeError
from t2spo_ray.modeling.hub import sha256

METHODS = ("tasks", "reset", "step")
AGENT_METHODS = ("tasks", "run")
NOT_FOR_AGENTS = ("context", "reply", "system")


class ClassSpec(EnvSpec):
    """The spec of a class that has `METHODS` or `AGENT_METHODS`."""

    _file: str
    """Where the class is, for errors."""
    _blocked = False

    @abstractmethod
    def _class(self) -> type: ...

    def _options(self) -> dict[str, Any]:
        return self.config.options | ({} if self.config.data in (None, GENERATED) else {"data": self.config.data})

    @property
    def is_agent(self) -> bool:
        return bool(_lacks(self._class(), METHODS))

    @property
    def blocking(self) -> bool:
        kind = self._class()
        return self._blocked or self.is_agent or is_async(kind) or getattr(kind, "blocking", False) is True

    def make(self) -> CheckedEnv | CheckedAgent:
        kind, options = self._class(), self._options()
        try:
            inspect.signature(kind).bind(**options)
        except TypeError as error:
            raise ConfigError(f"env.options and env.data do not fit {kind.__name__}: {error}") from None
        with _blaming(self._file):
            inner = run_on_loop(partial(kind, **options)) if is_async(kind) else kind(**options)
        made = CheckedAgent(inner) if self.is_agent else CheckedEnv(inner)
        self._blocked = made.blocking  # which an object may set only when it is built
        return made

    def prompter(self, *, think: bool) -> Prompter:
        kind = getattr(self._class(), "prompter", Prompter)
        if not (isinstance(kind, type) and issubclass(kind, Prompter)):
            raise ConfigError(f"{self._file}: `prompter` must be a subclass of envs.Prompter, not {kind!r}")
        with _blaming(self._file):
            return self._make_prompter(kind, think)

    def teacher(self, env: Env, first: Observation, rng: random.Random) -> Teacher:
        assert isinstance(env, CheckedEnv)
        if not hasattr(env.inner, "expert"):
            raise ConfigError(
                f"a warm start needs demonstrations, and {type(env.inner).__name__} has no `expert` method. Add one, "
                "or set warmstart.mistakes=1 to imitate random actions, or set warmstart.steps=0 and name a pretrained "
                "model in model.name"
            )
        return lambda past, now: env.invoke(env.inner.expert)

    def checked_tasks(self, split: str) -> Sequence[str]:
        changed = [key for key in NOT_FOR_AGENTS if getattr(self.config, key) != EnvConfig.model_fields[key].default]
        if self.is_agent and changed:
            raise ConfigError(f"env.{changed[0]} has no effect on an agent, which writes its own messages. Remove it")
        with self.opened() as env, _blaming(self._file):
            tasks = env.tasks(split)
            if isinstance(env, CheckedEnv):
                env.reset(tasks[0])
                if self.config.reply == "tools":
                    env.tools()
        return tasks

    def warnings(self, train: Sequence[str], held_out: Sequence[str]) -> list[str]:
        shared = len({*train} & {*held_out})
        return [f"{shared} of the {len(held_out)} held-out tasks are training tasks too"] if shared else []


class FileSpec(ClassSpec):
    """The spec of a class in a file. It carries the file's text, so that nodes need no copy."""

    def __init__(self, config: EnvConfig) -> None:
        super().__init__(config)
        self._file, self._name = split_file_name(config.name)
        try:
            self.source = Path(self._file).expanduser().read_bytes()
        except OSError as error:
            raise ConfigError(f"env.name: cannot read {Path(self._file).absolute()}: {error.strerror}") from error

    def facts(self) -> dict[str, object]:
        found: dict[str, object] = {"class": self._class().__name__, "sha256": hashlib.sha256(self.source).hexdigest()}
        if self.config.data not in (None, GENERATED) and (data := Path(str(self.config.data)).expanduser()).exists():
            files = [data] if data.is_file() else sorted(filter(Path.is_file, data.rglob("*")))
            listing = [(str(file.relative_to(data)), sha256(file)) for file in files]
            found["data_sha256"] = hashlib.sha256(ascii(listing).encode()).hexdigest()
        return found

    def _class(self) -> type:
        module = _run(self.source, self._file)
        fitting = {
            kind.__name__: kind
            for kind in vars(module).values()
            if isinstance(kind, type) and kind.__module__ == module.__name__ and not _missing(kind)
        }
        # A base or helper class with `tasks` and `run` does not compete with an environment.
        fitting = {name: kind for name, kind in fitting.items() if not _lacks(kind, METHODS)} or fitting
        if not self._name and len(fitting) == 1:
            return fitting.popitem()[1]
        if not self._name:
            raise ConfigError(
                f"{self._file} defines {len(fitting)} classes with the methods {', '.join(METHODS)}, or for an agent "
                f"tasks and run. Define one, or name it: env.name={self._file}:{next(iter(fitting), 'MyEnv')}"
            )
        if not isinstance(kind := getattr(module, self._name, None), type):
            raise ConfigError(
                f"{self._file} has no class {self._name}. It has: {', '.join(fitting) or 'none that fits'}"
            )
        if missing := _missing(kind):
            raise ConfigError(f"{self._name} in {self._file} lacks the methods: {', '.join(missing)}")
        return kind


def _missing(kind: type) -> list[str]:
    """The methods that a class lacks to be an environment, unless it is an agent."""
    return _lacks(kind, AGENT_METHODS) and _lacks(kind, METHODS)


def _lacks(kind: type, methods: Sequence[str]) -> list[str]:
    return [method for method in methods if not callable(getattr(kind, method, None))]


@cache
def _run(source: bytes, file: str) -> ModuleType:
    """The file as a module, run once in a process.

    Its folder goes last on the path, so that its neighbours hide no installed package.
    """
    path = Path(file).expanduser().absolute()
    module = ModuleType(f"t2spo_env_{hashlib.sha256(source).hexdigest()[:12]}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    sys.path.append(str(path.parent))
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
