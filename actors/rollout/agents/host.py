"""The process in which agents run, so that their work never holds up the engine's interpreter.

Each agent object has a connection to the rollout worker, and a thread here or else a forked process of its own. So has
an environment that needs its own process.
"""

import logging
import multiprocessing
import os
import re
import resource
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import envs
from actors.rollout.env_calls import CLOSE_SECONDS, EnvCrash, EnvHang, NeedsOwnProcess, files_read, guarded, newly_read
from actors.rollout.watching import guard_process, watch_files
from envs.event_loop import run_on_calling_thread
from envs.protocol import Closes
from t2spo_ray.errors import T2spoError

logger = logging.getLogger(__name__)

KEY_PREFIX = "t2spo-key-"
KEY = re.compile(rf"{KEY_PREFIX}[0-9a-f]{{48}}".encode())
FULL = 0.9
"""With this share of its file descriptors in use, a process is taken to have run out of them."""

_episode: ContextVar[tuple[bytes, Connection]] = ContextVar("episode")
"""The key of the episode that this thread or task plays, and the connection that waits for its outcome."""


def main(descriptor: int) -> None:
    """Serve agents until the worker closes this connection or dies. Then give them some time to close."""
    control = Connection(descriptor)
    config, sources, isolated = control.recv()
    spec = envs.load(config, sources)
    if spec.task_files:
        spec.task_files.sha256()  # which reads the rows, once for all forks
    kind = multiprocessing.get_context("fork").Process if isolated else threading.Thread
    watch_files()
    if not isolated:
        _keep_keys_apart()
        guard_process()
    with suppress(EOFError):
        while True:
            kind(target=_serve_alone if isolated else serve, args=[spec, Connection(recv_handle(control))]).start()
    deadline = threading.Timer(CLOSE_SECONDS, os.killpg, [0, signal.SIGKILL])
    deadline.daemon = True
    deadline.start()


def serve(spec: envs.EnvSpec, connection: Connection) -> None:
    """Answer the worker's calls to one agent object, and close it after the last."""
    agent: Any = None
    with connection, suppress(EOFError, OSError):
        try:
            while True:
                name, arguments = connection.recv()
                if name == "run":
                    _episode.set((arguments[1].api_key.encode(), connection))
                try:
                    agent = agent or guarded(spec.make)
                    found = os.getpid() if name == "pid" else getattr(agent, name, False)
                    result = guarded(found, *arguments) if callable(found) else found
                except T2spoError as error:
                    result = error
                connection.send((_out_of_descriptors() or result, newly_read()))
        finally:
            if agent:
                _close(agent)


def receive(connection: Connection) -> Any:
    """The result that `serve` sent for a call. An error is raised."""
    result, files = connection.recv()
    files_read.update(files)
    if isinstance(result, Exception):
        raise result
    return result


def _serve_alone(spec: envs.EnvSpec, connection: Connection) -> None:
    run_on_calling_thread()  # which is this process's main thread, so that `async def` code can set alarms too
    serve(spec, connection)


def _close(agent: Closes) -> None:
    try:
        guarded(agent.close)
    except EnvCrash as crash:
        logger.warning("closing an agent failed with %s", crash)


def _out_of_descriptors() -> EnvHang | None:
    """An error if this process is nearly out of file descriptors. An agent that catches all errors would hide that."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError):
        if len(os.listdir("/dev/fd")) < FULL * limit:  # noqa: PTH208
            return None
    return EnvHang(f"the agents' process out of its {limit} file descriptors. Close clients, or raise `ulimit -Hn`")


def _keep_keys_apart() -> None:
    """Stop an agent before it puts a key into the process's environment, or sends that of another episode."""

    def watched(function: Callable[..., Any], *, allows_own: bool) -> Callable[..., Any]:
        def call(first: object, data: bytes, *rest: object) -> Any:
            found = KEY.search(os.fsencode(data) if isinstance(data, str) else data)
            key, connection = _episode.get((b"", None))
            if found and connection and not (allows_own and found[0] == key):
                fault = NeedsOwnProcess("an agent that keeps its key in os.environ or in another global")
                connection.send((fault, ()))  # at once, since the agent may catch the error
                raise fault
            return function(first, data, *rest)

        return call

    for owner, name in (os, "putenv"), (socket.socket, "send"), (socket.socket, "sendall"):
        setattr(owner, name, watched(getattr(owner, name), allows_own=owner is not os))
