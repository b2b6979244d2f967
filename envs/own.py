"""A user's own environment, from one Python file."""

import hashlib
import inspect
import random
import sys
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from numbers import Real
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from envs.prompter import Prompter
from envs.protocol import Env, Observation, Teacher
from envs.spec import EnvSpec
from t2spo_ray.config import GENERATED, EnvConfig, split_file_name
from t2spo_ray.errors import ConfigError, T2spoError, UserCodeError
from t2spo_ray.modeling.hub import sha256

METHODS = ("tasks", "reset", "step")
MAX_REWARD = 10**9


class FileSpec(EnvSpec):
    """The spec of an environment in a file. It carries the file's text, so that nodes need no copy."""

    def __init__(self, config: EnvConfig) -> None:
        super().__init__(config)
        self._file, self._name = split_file_name(config.name)
        try:
            self.source = Path(self._file).expanduser().read_bytes()
        except OSError as error:
            raise ConfigError(f"env.name: cannot read {Path(self._file).absolute()}: {error.strerror}") from error

    def make(self) -> "CheckedEnv":
        kind, options = self._class(), dict(self.config.options)
        if self.config.data not in (None, GENERATED):
            options["data"] = self.config.data
        try:
            inspect.signature(kind).bind(**options)
        except TypeError as error:
            raise ConfigError(f"env.options and env.data do not fit {kind.__name__}: {error}") from None
        with _blaming(self._file):
            return CheckedEnv(kind(**options))

    def prompter(self, *, think: bool) -> Prompter:
        kind = getattr(self._class(), "prompter", Prompter)
        if not (isinstance(kind, type) and issubclass(kind, Prompter)):
            raise ConfigError(f"{self._file}: `prompter` must be a subclass of envs.Prompter, not {kind!r}")
        with _blaming(self._file):
            return kind(self.config.prompt, self.config.window, think=think)

    def teacher(self, env: Env, first: Observation, rng: random.Random) -> Teacher:
        assert isinstance(env, CheckedEnv)
        if not hasattr(env.inner, "expert"):
            raise ConfigError(
                f"a warm start needs demonstrations, and {type(env.inner).__name__} has no `expert` method. Add one, "
                "or set warmstart.mistakes=1 to imitate random actions, or set warmstart.steps=0 and name a pretrained "
                "model in model.name"
            )
        return lambda past, now: env.inner.expert()

    def facts(self) -> dict[str, object]:
        found: dict[str, object] = {"class": self._class().__name__, "sha256": hashlib.sha256(self.source).hexdigest()}
        if self.config.data not in (None, GENERATED) and (data := Path(str(self.config.data)).expanduser()).exists():
            files = [data] if data.is_file() else sorted(filter(Path.is_file, data.rglob("*")))
            listing = [(str(file.relative_to(data)), sha256(file)) for file in files]
            found["data_sha256"] = hashlib.sha256(ascii(listing).encode()).hexdigest()
        return found

    def checked_tasks(self, split: str) -> Sequence[str]:
        with closing(self.make()) as env, _blaming(self._file):
            tasks = env.tasks(split)
            env.reset(tasks[0])
        return tasks

    def warnings(self, train: Sequence[str], held_out: Sequence[str]) -> list[str]:
        shared = len({*train} & {*held_out})
        return [f"{shared} of the {len(held_out)} held-out tasks are training tasks too"] if shared else []

    def _class(self) -> type:
        module = _run(self.source, self._file)
        fitting = {
            kind.__name__: kind
            for kind in vars(module).values()
            if isinstance(kind, type) and kind.__module__ == module.__name__ and not _missing(kind)
        }
        if not self._name and len(fitting) == 1:
            return fitting.popitem()[1]
        if not self._name:
            raise ConfigError(
                f"{self._file} defines {len(fitting)} classes with the methods {', '.join(METHODS)}. Define one, "
                f"or name it: env.name={self._file}:{next(iter(fitting), 'MyEnv')}"
            )
        if not isinstance(kind := getattr(module, self._name, None), type):
            raise ConfigError(
                f"{self._file} has no class {self._name}. It has: {', '.join(fitting) or 'none that fits'}"
            )
        if missing := _missing(kind):
            raise ConfigError(f"{self._name} in {self._file} lacks the methods: {', '.join(missing)}")
        return kind


class CheckedEnv:
    """A user's environment, checked against the protocol and given its optional parts."""

    def __init__(self, inner: Any) -> None:
        self.inner, self.blocking = inner, bool(getattr(inner, "blocking", False))

    def tasks(self, split: str) -> Sequence[str]:
        given = self.inner.tasks(split)
        if isinstance(given, (str, set, frozenset)) or not (tasks := list(given or ())):
            raise self._broken("tasks", f"must give a list of task ids for {split!r}, and gave {given!r:.80}")
        if wrong := [task for task in tasks if not isinstance(task, str)]:
            raise self._broken("tasks", f"must give strings, and gave {wrong[0]!r:.80}")
        if len({*tasks}) < len(tasks):
            raise self._broken("tasks", f"gave {Counter(tasks).most_common(1)[0][0]!r} more than once")
        return [*map(_plain, tasks)]

    def reset(self, task: str) -> Observation:
        if (first := self._checked("reset", self.inner.reset(task))).done:
            raise self._broken("reset", f"gave an episode that is already done, on {task!r}")
        return first

    def step(self, action: str) -> Observation:
        return self._checked("step", self.inner.step(action))

    def close(self) -> None:
        if hasattr(self.inner, "close"):
            self.inner.close()

    def _checked(self, method: str, seen: object) -> Observation:
        if not isinstance(seen, Observation):
            raise self._broken(
                method, f"must return an envs.Observation, not {seen!r:.80}. For Gymnasium, use envs.GymText"
            )
        if not isinstance(seen.text, str):
            raise self._broken(method, f"gave a text that is no string: {seen.text!r:.80}")
        if not isinstance(seen.actions, (list, tuple)) or not all(isinstance(item, str) for item in seen.actions):
            raise self._broken(method, f"gave actions that are no list of strings: {seen.actions!r:.80}")
        if not (isinstance(seen.reward, Real) and abs(seen.reward) <= MAX_REWARD):
            raise self._broken(
                method, f"gave a reward that is no finite number within ±{MAX_REWARD:,}: {seen.reward!r:.80}"
            )
        if seen.success and not seen.done:
            raise self._broken(method, "gave success without done. A success ends the episode")
        flags = map(bool, (seen.done, seen.success, seen.truncated))
        return Observation(_plain(seen.text), [*map(_plain, seen.actions)], float(seen.reward), *flags)

    def _broken(self, method: str, fault: str) -> ConfigError:
        return ConfigError(f"{type(self.inner).__name__}.{method} {fault}")


def _plain(text: str) -> str:
    """The text as a plain `str` that UTF-8 can hold. A subclass from the user's file could not be sent to an actor."""
    return str.encode(text, errors="replace").decode()


def _missing(kind: type) -> list[str]:
    return [method for method in METHODS if not callable(getattr(kind, method, None))]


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
    while trace and trace.tb_frame.f_globals["__name__"] in (__name__, "contextlib"):
        trace = trace.tb_next
    return trace
