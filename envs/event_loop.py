"""The event loop of users' `async def` code.

It has a thread of its own, so that a blocking call in such code cannot stall the engine or the endpoint. A process
has one, so that environments can share a client or a semaphore.
"""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_loops: list[asyncio.AbstractEventLoop] = []
_on_calling_thread = threading.Event()
_starting = threading.Lock()
_tasks: set[asyncio.Task[None]] = set()
"""The running tasks. asyncio holds only weak references to them."""


def run_on_loop(function: Callable[[], Any]) -> Any:
    """The result of calling the function on that loop, awaited if it must be. This thread waits for it."""
    result: Future[Any] = Future()

    async def work() -> None:
        task = asyncio.current_task()
        _tasks.add(task)  # type: ignore[arg-type]
        try:
            found = function()
            result.set_result(await found if inspect.isawaitable(found) else found)
        except asyncio.CancelledError as error:
            result.set_exception(RuntimeError("the call was cancelled").with_traceback(error.__traceback__))
        except BaseException as error:  # `SystemExit` would end the loop
            result.set_exception(error)
        finally:
            _tasks.discard(task)

    if _on_calling_thread.is_set():
        _loops[0].run_until_complete(work())
        return result.result()
    with _starting:
        if not _loops:
            _loops.append(asyncio.new_event_loop())
            threading.Thread(target=_loops[0].run_forever, daemon=True).start()
    asyncio.run_coroutine_threadsafe(work(), _loops[0])
    return result.result()


def run_on_calling_thread() -> None:
    """From now on, run the loop only during a call, on the caller's thread. It suits a process with one object."""
    _loops[:] = [asyncio.new_event_loop()]
    _on_calling_thread.set()


def awaited(result: Any) -> Any:
    """The result of a call, awaited on that loop if it must be."""
    return run_on_loop(lambda: result) if inspect.isawaitable(result) else result


def is_async(kind: type) -> bool:
    """Whether a class plays with `async def` methods. All its code then runs on that loop."""
    return any(inspect.iscoroutinefunction(getattr(kind, name, None)) for name in ("reset", "step", "run"))
