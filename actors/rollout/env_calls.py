"""Calls into an environment, whose code may raise anything, exit, or never return."""

import asyncio
import ctypes
import math
import random
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext, suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from actors.rollout.outages import outage_wait
from actors.rollout.stopwatch import Stopwatch
from actors.rollout.watching import LIBRARIES, watching
from t2spo_ray.config import RolloutConfig
from t2spo_ray.errors import T2spoError, UserCodeError
from t2spo_ray.text import loggable
from t2spo_ray.types import Episode

T = TypeVar("T")

TICK_SECONDS = 0.25
CLOSE_SECONDS = 10
"""How long blocking environments and agents get to close."""
TRACEBACK_CHARS = 4000

_jitter = random.SystemRandom()  # the global generator is the user's
files_read: set[str] = set()
"""The paths that guarded calls have opened in this process, and that no episode has reported yet."""


class EnvCrash(T2spoError):
    """A call into an environment or an agent raised.

    `traceback` is set if the policy's action may have caused it, and is empty for an outside fault.
    """

    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(loggable(message))
        self.traceback = loggable(traceback)[-TRACEBACK_CHARS:]
        self.retry_after: float | None = None
        """For an outage, the seconds that the service asked us to wait."""
        self.episode: Episode | None = None
        """The failure that it counts as, if it happens in every replay."""

    def blamed_on(self, episode: Episode) -> Episode:
        """The episode so far as the policy's failure. If a replay must decide whose it is, this raises itself."""
        self.episode = episode.with_error(self.traceback) if self.traceback else None
        if not self.episode or isinstance(self, EnvHang):
            raise self
        return self.episode


class EnvHang(EnvCrash):
    """An environment did not return in time. It may still be running, so it is not closed."""

    @classmethod
    def timed_out(cls, message: str) -> "EnvHang":
        """A hang that the policy's action may have caused."""
        return cls(message, f"Every attempt ended with {message}")


class NeedsOwnProcess(EnvCrash):
    """An environment or an agent did something that does not work in a process which it shares."""


class Interrupt(BaseException):
    """Raised into a call that hangs. It is no `Exception`, so the environment lets it through."""


def guarded(function: Callable[..., T], *arguments: object, shares_process: bool = True) -> T:
    """The function's result. Whatever it raises becomes an `EnvCrash`, except an error that a retry cannot mend."""
    with watching(shares_process=shares_process) as effects:
        try:
            return function(*arguments)
        except UserCodeError as error:
            raise _crash(error, str(error)) from error
        except (T2spoError, KeyboardInterrupt):
            raise
        except Interrupt as error:
            place = where(error, skip=1)
            raise EnvHang.timed_out(f"a call that was interrupted after rollout.hang_seconds{place}") from None
        except BaseException as error:  # also `SystemExit` and `CancelledError`
            raise _crash(error, f"{error!r}{where(error)}", "".join(traceback.format_exception(error))) from error
        finally:
            files_read.update(effects.files)
            if effects.needs_own_process:  # whatever it returned or raised is then wrong
                raise NeedsOwnProcess(f"code that {effects.needs_own_process}")


def _crash(error: BaseException, message: str, trace: str = "") -> EnvCrash:
    wait = outage_wait(error)
    crash = EnvCrash(message, trace if wait is None else "")
    crash.retry_after = wait
    return crash


def newly_read() -> tuple[str, ...]:
    """The paths in `files_read`, which is emptied."""
    return tuple(files_read.pop() for _ in range(len(files_read)))


def backoff(crash: EnvCrash, earlier: int, config: RolloutConfig) -> float:
    """The seconds to wait after a crash, given the number before it. Jitter keeps a round's retries apart."""
    if crash.retry_after is None:
        return 0.0
    own = config.retry_seconds * 3**earlier
    return min(max(own, crash.retry_after) + _jitter.random() * own, config.hang_seconds)


def retried(function: Callable[[], T], config: RolloutConfig) -> T:
    """The function's result. It is called again, up to `rollout.retries` times, while a user's environment raises."""
    for attempt in range(config.retries):
        try:
            return function()
        except (UserCodeError, EnvCrash) as error:
            time.sleep(backoff(error if isinstance(error, EnvCrash) else _crash(error, ""), attempt, config))
    return function()


def where(error: BaseException, skip: int = 0) -> str:
    """The words ` at FILE, line N`, for the innermost place outside a library. `skip` leaves out the last frames."""
    frames = [*traceback.extract_tb(error.__traceback__)]
    frames = frames[: len(frames) - skip]
    ours = [frame for frame in frames if not frame.filename.startswith(LIBRARIES) and frame.filename != __file__]
    frame = (ours or frames)[-1]
    return f" at {frame.filename}, line {frame.lineno}"


class EnvThread:
    """The one thread that builds, calls and closes a blocking environment, as a sqlite connection needs.

    Each call waits for `turn` before its time starts.
    """

    def __init__(self, turn: AbstractAsyncContextManager[Any] | None = None) -> None:
        self.turn = turn or nullcontext()
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[object, ...]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)  # an executor's would keep the process alive
        self._thread.start()

    def submit(self, function: Callable[..., T], *arguments: object) -> Future[T]:
        """The future of a guarded call."""
        result: Future[T] = Future()
        self._jobs.put((result, function, arguments))
        return result

    def end(self) -> None:
        """Let the thread end after the calls that it has."""
        self._jobs.put(None)

    async def interrupt(self) -> None:
        """Raise `Interrupt` in the thread if it is computing, so that an endless loop frees its core.

        A sleeping thread would leave the exception pending, which in Python 3.11 hangs a debugger.
        """
        thread = self._thread.ident or 0
        if hasattr(time, "pthread_getcpuclockid"):
            clock = time.pthread_getcpuclockid(thread)
            before = time.clock_gettime(clock)
            await asyncio.sleep(TICK_SECONDS)
            if time.clock_gettime(clock) == before:
                return
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Interrupt))

    def _serve(self) -> None:
        with suppress(Interrupt):  # a call may return just as it is given up
            for result, function, arguments in iter(self._jobs.get, None):
                result.set_running_or_notify_cancel()  # so that it still takes a result once it is given up
                try:
                    result.set_result(guarded(function, *arguments))
                except BaseException as error:
                    result.set_exception(error)


class EnvCalls:
    """Makes a rollout loop's calls, from a thread if they block, and knows how long each has taken."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        """The seconds that a call may take."""
        self.abandoned = False
        """Once set, a new call cancels its episode."""
        self.ticks = 0
        """A heartbeat that grows while a call waits within its time limit, so that its worker is not replaced."""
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

    async def call(
        self, function: Callable[..., T], *arguments: object, thread: EnvThread | None, timed: bool = True
    ) -> T:
        """The function's result, from the environment's thread if it has one."""
        if self.abandoned:
            raise asyncio.CancelledError
        if not thread:
            result = self.inline(function, *arguments)
            return await result if asyncio.iscoroutine(result) else result
        async with thread.turn:
            waiting = asyncio.wrap_future(thread.submit(function, *arguments))
            began = time.monotonic()
            try:
                await self._wait(waiting, began if timed else math.inf)
            except asyncio.CancelledError:
                await self._wait(waiting, began)  # a thread cannot be cancelled, and its environment will be closed
                raise
        if not waiting.done():
            await thread.interrupt()
            waiting.cancel()
            raise EnvHang.timed_out(f"a call that took over rollout.hang_seconds={self.limit:g}")
        return waiting.result()

    async def pause(self, seconds: float) -> None:
        """Wait, with a heartbeat."""
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.ticks += 1
            await asyncio.sleep(min(left, TICK_SECONDS))

    async def watch(self, over: asyncio.Event, idle_seconds: Callable[[], float], limit: float) -> None:
        """Wait for the end of an agent's episode, which may take any time while the agent keeps calling the policy."""
        while not over.is_set():
            idle = idle_seconds()
            if idle > limit:
                idled = f"an agent that made no call and did not return for rollout.hang_seconds={limit:g}"
                raise EnvHang.timed_out(idled)
            self.ticks += idle > 0
            with suppress(TimeoutError):
                async with asyncio.timeout(TICK_SECONDS):
                    await over.wait()

    async def _wait(self, waiting: asyncio.Future[T], began: float) -> None:
        while not waiting.done() and time.monotonic() - began <= self.limit:
            await asyncio.wait([waiting], timeout=TICK_SECONDS)
            self.ticks += 1


@contextmanager
def blaming_the_prompter() -> Iterator[None]:
    """A context in which an error is the prompter's, which no retry of the task would mend."""
    try:
        yield
    except T2spoError:
        raise
    except (Exception, SystemExit) as error:
        raise UserCodeError(f"the environment's prompter raised {error!r}{where(error)}") from error
