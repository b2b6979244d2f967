"""A watchdog thread that ends hanging steps. It is for runs without Ray, where no other process could."""

import asyncio
import signal
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from actors.backends.stopping import StopSignal
from actors.rollout.env_calls import TICK_SECONDS, EnvCalls, Interrupt

T = TypeVar("T")

GRACE_SECONDS = 2
"""After a request to stop, how long a step may still take."""


async def watched(playing: Coroutine[Any, Any, T], calls: EnvCalls, stop: StopSignal) -> T:
    """The coroutine's result. A call that hangs meanwhile is given up, and a request to stop cancels all."""
    task = asyncio.ensure_future(playing)
    events = asyncio.get_running_loop()
    ended = threading.Event()
    main = threading.current_thread() is threading.main_thread()  # only the main thread gets signals

    def interrupt(*_: object) -> None:
        if calls.is_overdue:
            raise Interrupt

    def watch() -> None:
        while not ended.wait(TICK_SECONDS):
            if stop.requested and not calls.abandoned:
                calls.abandoned = True
                calls.limit = min(calls.limit, GRACE_SECONDS)
                events.call_soon_threadsafe(task.cancel)
            if main and calls.is_overdue:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)

    before = signal.signal(signal.SIGUSR2, interrupt) if main else None
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        return await task
    finally:
        ended.set()
        watcher.join()
        if main:
            signal.signal(signal.SIGUSR2, before)
