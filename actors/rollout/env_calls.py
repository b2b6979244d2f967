"""Calls into an environment, whose code may raise anything, exit, or never return."""

import asyncio
import errno
import math
import socket
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from actors.rollout.stopwatch import Stopwatch
from t2spo_ray.errors import T2spoError, TransientError, UserCodeError
from t2spo_ray.text import loggable

T = TypeVar("T")

TICK_SECONDS = 0.25
CLOSE_SECONDS = 10
"""How long blocking environments and agents get to close."""
TRACEBACK_CHARS = 4000
MACHINE_FAULTS = (errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)
LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))


class EnvCrash(T2spoError):
    """A call into an environment or an agent raised.

    `traceback` is set if the policy's action may have caused it, and is empty for an outside fault.
    """

    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(loggable(message))
        self.traceback = loggable(traceback)


class EnvHang(EnvCrash):
    """An environment did not return in time. It may still be running, so it is not closed."""


class Interrupt(BaseException):
    """Raised into a call that hangs on the main thread. It is no `Exception`, so the environment lets it through."""


def guarded(function: Callable[..., T], *arguments: object) -> T:
    """The function's result. Whatever it raises becomes an `EnvCrash`, except an error that a retry cannot mend."""
    try:
        return function(*arguments)
    except UserCodeError as error:
        raise EnvCrash(str(error)) from error
    except T2spoError:
        raise
    except Interrupt as error:
        raise EnvHang(f"a call that was interrupted after rollout.hang_seconds{where(error, skip=1)}") from None
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # also `SystemExit` and `CancelledError`
        trace = "" if is_transient(error) else "".join(traceback.format_exception(error))[-TRACEBACK_CHARS:]
        raise EnvCrash(f"{error!r}{where(error)}", trace) from error


def is_transient(error: BaseException | None) -> bool:
    """Whether an error, or one that led to it, comes from the network or the machine.

    HTTP clients have their own classes for a failed connection, which share nothing but a word in their names.
    """
    if error is None:
        return False
    if isinstance(error, TransientError) or any("Connect" in kind.__name__ for kind in type(error).__mro__):
        return True
    if isinstance(error, socket.gaierror) or (isinstance(error, OSError) and error.errno in MACHINE_FAULTS):
        return True
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return any(map(is_transient, [error.__cause__ or error.__context__, *members]))


def retried(function: Callable[[], T], retries: int) -> T:
    """The function's result. It is called again, this many times, while a user's environment raises in it."""
    for _ in range(retries):
        with suppress(UserCodeError, EnvCrash):
            return function()
    return function()


def where(error: BaseException, skip: int = 0) -> str:
    """The words ` at FILE, line N`, for the innermost place outside a library. `skip` leaves out the last frames."""
    frames = [*traceback.extract_tb(error.__traceback__)]
    frames = frames[: len(frames) - skip]
    ours = [frame for frame in frames if not frame.filename.startswith(LIBRARIES) and frame.filename != __file__]
    frame = (ours or frames)[-1]
    return f" at {frame.filename}, line {frame.lineno}"


class EnvThread:
    """The one thread that builds, calls and closes a blocking environment, as a sqlite connection needs."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[object, ...]] | None] = SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()  # an executor's would keep the process from exiting

    def submit(self, function: Callable[..., T], *arguments: object) -> Future[T]:
        """The future of a guarded call."""
        result: Future[T] = Future()
        self._jobs.put((result, function, arguments))
        return result

    def end(self) -> None:
        """Let the thread end after the calls that it has."""
        self._jobs.put(None)

    def _serve(self) -> None:
        for result, function, arguments in iter(self._jobs.get, None):
            try:
                result.set_result(guarded(function, *arguments))
            except BaseException as error:
                result.set_exception(error)


class EnvCalls:
    """Makes a rollout loop's calls, from a thread if they block, and knows how long each has taken."""

    def __init__(self) -> None:
        self.limit = math.inf
        """The seconds that a call may take. Under Ray there is no limit here, since the pool replaces the worker."""
        self.abandoned = False
        """Once set, a new call cancels its episode."""
        self.ticks = 0
        """A heartbeat that grows while an agent works within its time limit, so that its worker is not replaced."""
        self.stalling = Stopwatch()
        """The calls that run on the event loop, during which the engine gets no turn."""
        self._began: float | None = None

    @property
    def is_overdue(self) -> bool:
        """Whether a call is holding up the event loop for longer than the limit."""
        began = self._began
        return began is not None and time.monotonic() - began > self.limit

    def inline(self, function: Callable[..., T], *arguments: object) -> T:
        """The function's result, from this thread."""

        def timed() -> T:
            self._began = time.monotonic()
            try:
                return function(*arguments)
            finally:
                self._began = None

        with self.stalling:
            return guarded(timed)

    async def call(self, function: Callable[..., T], *arguments: object, thread: EnvThread | None) -> T:
        """The function's result, from the environment's thread if it has one."""
        if self.abandoned:
            raise asyncio.CancelledError
        if not thread:
            result = self.inline(function, *arguments)
            return await result if asyncio.iscoroutine(result) else result
        waiting = asyncio.wrap_future(thread.submit(function, *arguments))
        began = time.monotonic()
        try:
            await self._wait(waiting, began)
        except asyncio.CancelledError:
            await self._wait(waiting, began)  # a thread cannot be cancelled, and its environment is about to be closed
            raise
        if not waiting.done():
            raise EnvHang(f"a call that took over rollout.hang_seconds={self.limit:g}")
        return waiting.result()

    async def watch(self, over: asyncio.Event, idle_seconds: Callable[[], float], limit: float) -> None:
        """Wait for the end of an agent's episode, which may take any time while the agent keeps calling the policy."""
        while not over.is_set():
            idle = idle_seconds()
            if idle > limit:
                raise EnvHang(f"an agent that made no call and did not return for rollout.hang_seconds={limit:g}")
            self.ticks += idle > 0
            with suppress(TimeoutError):
                async with asyncio.timeout(TICK_SECONDS):
                    await over.wait()

    async def _wait(self, waiting: asyncio.Future[T], began: float) -> None:
        while not waiting.done() and time.monotonic() - began <= self.limit:
            await asyncio.wait([waiting], timeout=TICK_SECONDS)


@contextmanager
def blaming_the_prompter() -> Iterator[None]:
    """A context in which an error is the prompter's, which no retry of the task would mend."""
    try:
        yield
    except T2spoError:
        raise
    except (Exception, SystemExit) as error:
        raise UserCodeError(f"the environment's prompter raised {error!r}{where(error)}") from error
