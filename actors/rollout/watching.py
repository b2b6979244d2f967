"""Notes what a user's code does besides returning: the files that it reads, and what it does to its whole process."""

import _signal
import os
import signal
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from t2spo_ray.packages import PACKAGES, ROOT

LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))
TIMERS = (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)


@dataclass
class Effects:
    """What some code has done."""

    files: set[str] = field(default_factory=set)
    """The paths that it opened for reading."""
    shares_process: bool = False
    """It runs beside other episodes."""
    needs_own_process: str = ""
    """What it tried that does not work beside them, in words."""


class _Refused(BaseException):
    """Ends the call. After an ordinary error it might go on, such as with no limit on its time."""


_current: ContextVar[tuple[Effects, ...]] = ContextVar("effects", default=())


@contextmanager
def watching(*, shares_process: bool = False) -> Iterator[Effects]:
    """A context that gives the effects of this thread's code, and of the coroutines that it starts."""
    effects = Effects(shares_process=shares_process)
    token = _current.set((*_current.get(), effects))
    try:
        yield effects
    finally:
        _current.reset(token)


@cache
def watch_files() -> None:
    """Note opened files in this process from now on. Python cannot remove the hook again."""

    def note(event: str, arguments: tuple[object, ...]) -> None:
        if event == "open" and isinstance(arguments[0], (str, os.PathLike)) and arguments[1] == "r":
            for effects in _current.get():
                effects.files.add(os.path.abspath(arguments[0]))  # noqa: PTH100

    sys.addaudithook(note)


@cache
def guard_process() -> None:
    """From now on, stop code that shares this process before it sets an alarm or changes the working folder.

    Python refuses an alarm off the main thread, but graders often catch that error, and give 0.
    """
    install = _signal.signal  # `signal.signal` looks this up at each call, however it was imported
    process = os.getpid()

    def refuse(what: str) -> None:
        sharing = [effects for effects in _current.get() if effects.shares_process]
        if sharing and os.getpid() == process:  # a forked child, such as a sandbox, is alone
            for effects in sharing:
                effects.needs_own_process = what
            raise _Refused

    def set_handler(number: int, handler: object) -> object:
        if number in TIMERS and threading.current_thread() is not threading.main_thread():
            refuse("sets an alarm")
        return install(number, handler)

    _signal.signal = set_handler
    sys.addaudithook(lambda event, _: refuse("changes the working folder") if event == "os.chdir" else None)


def is_the_users(file: Path) -> bool:
    """Whether a file is no library's, none of ours, and no cache or setting of the machine's."""
    ours = (str(ROOT / name) + os.sep for name in ("t2spo_ray", *PACKAGES))
    if str(file).startswith((*LIBRARIES, *ours, "/proc/", "/sys/", "/etc/", "/usr/share/")):
        return False
    is_hidden = file.suffix != ".py" and any(part.startswith(".") for part in Path(relative(file)).parts)
    return not is_hidden and file.suffix != ".pyc" and "site-packages" not in file.parts and file.is_file()


def relative(file: Path) -> str:
    """The path from the working folder, if the file is in that. Each Ray job has its copy of it in another place."""
    return str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)
