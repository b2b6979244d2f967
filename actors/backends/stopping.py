"""Turns Ctrl-C, a scheduler's signal and `ray job stop` into a request to stop, which a run acts on between stages."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

from actors.rollout.env_calls import where
from t2spo_ray.errors import UserCodeError

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGXCPU)
"""Ctrl-C, a request to end, a closed terminal, and the warnings that schedulers send before a time limit."""


class Stopped(SystemExit):
    """The exit of a run that was asked to stop, with the status that shells give to its signal."""


class StopSignal:
    """A request to stop, which a signal sets and the backend acts on."""

    def __init__(self, *, at_once: bool = False) -> None:
        self.at_once = at_once
        """While this is set there is nothing to save, so a signal interrupts the work."""
        self._signal: int | None = None

    @property
    def requested(self) -> bool:
        return bool(self._signal)

    def raise_if_requested(self) -> None:
        """Raise `Stopped` if a signal has come."""
        if self._signal:
            raise Stopped(128 + self._signal)

    @contextmanager
    def listening(self, say: Callable[[str], None]) -> Iterator[None]:
        """A context in which signals become requests. A second Ctrl-C interrupts at once."""

        def note(number: int, _: FrameType | None) -> None:
            is_impatient = self._signal and number == signal.SIGINT
            self._signal = number
            if self.at_once or is_impatient:
                raise KeyboardInterrupt
            notice = "stopping, after a checkpoint. Another Ctrl-C leaves without one"
            threading.Thread(target=say, args=[notice]).start()  # the interrupted code may be printing

        main = threading.current_thread() is threading.main_thread()  # only the main thread gets signals
        under_nohup = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
        before = {number: signal.signal(number, note) for number in {*SIGNALS} - under_nohup if main}
        try:
            yield
        except KeyboardInterrupt:
            if self.at_once:
                say("stopped before any round was played")
                self.raise_if_requested()
            raise
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


@contextmanager
def signals_blocked() -> Iterator[None]:
    """A context whose child processes never get these signals. A scheduler sends them to every process of a job."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def no_silent_exit() -> Iterator[None]:
    """A context that turns `sys.exit` and `os._exit` in a user's code into an error. Status 0 means a finished run."""
    exit_now = os._exit
    ours = os.getpid()

    def exit_by_raising(status: int) -> NoReturn:
        if os.getpid() != ours:  # a forked child must not unwind into its parent's code
            exit_now(status)
        raise SystemExit(status)

    os._exit = exit_by_raising
    try:
        yield
    except Stopped:
        raise
    except SystemExit as error:
        raise UserCodeError(f"your code exited before the run had finished, with {error!r}{where(error)}") from error
    finally:
        os._exit = exit_now
