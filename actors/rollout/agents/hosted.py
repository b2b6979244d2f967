"""The rollout worker's side of the processes in which agents run."""

import asyncio
import logging
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from typing import Any
from weakref import WeakSet

from actors.rollout.agents.host import receive
from actors.rollout.env_calls import CLOSE_SECONDS, EnvCalls, EnvHang, NeedsOwnProcess
from envs import EnvSpec
from envs.checked import Checked
from t2spo_ray.config import Config
from t2spo_ray.errors import ConfigError
from t2spo_ray.types import Episode

logger = logging.getLogger(__name__)

START = """
import sys
sys.path[:] = {path!r}
from t2spo_ray.packages import import_ours
import_ours()
from actors.rollout.agents.host import main
main({descriptor})
"""
DESCRIPTORS_PER_AGENT = 4
MOST_DESCRIPTORS = 1 << 16


class Host:
    """A process that runs `host.main`."""

    def __init__(self, spec: EnvSpec, *, isolated: bool) -> None:
        self.busy = 0
        """How many calls are under way in it."""
        self.connections: WeakSet[Connection] = WeakSet()
        self.ending = threading.Thread(target=self._end)
        self._control, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", START.format(path=[*map(str, sys.path)], descriptor=theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the worker's to act on, and the whole group can be ended
            )
        self._control.send((spec.config, {**spec.sources}, isolated))

    def connect(self) -> Connection:
        """The connection to a new agent object."""
        ours, theirs = Pipe()
        with theirs, suppress(ConnectionError):  # if the process has died, the first use will show it
            send_handle(self._control, theirs.fileno(), self._process.pid)
        self.connections.add(ours)
        return ours

    def close(self) -> None:
        """Have the process close its agents and end."""
        for connection in [*self.connections, self._control]:
            connection.close()
        if not self.ending.ident:
            self.ending.start()

    def _end(self) -> None:
        """Kill what is left, since an agent that is stuck in compiled code keeps the host from doing so."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(CLOSE_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


class HostedAgent(Checked):
    """Stands for an agent object in a host. Its methods give coroutines, which `EnvCalls.call` awaits."""

    blocking = False
    connection: Connection | None = None

    def __init__(self, hosts: "Hosts") -> None:
        self._hosts = hosts

    def task_type(self, task: str) -> Any:
        return self._hosts.ask(self, "task_type", task)

    def score(self, episodes: list[Episode]) -> Any:
        return self._hosts.ask(self, "score", episodes)

    def close(self) -> None:
        if self.connection:
            self.connection.close()


class Hosts:
    """Makes and calls agents in the current host.

    Python cannot kill a thread. So when an agent hangs, its host process gets no new calls, and is ended once its
    other agents have finished.
    """

    blocking = False

    def __init__(self, spec: EnvSpec, calls: EnvCalls, config: Config) -> None:
        _raise_descriptor_limit(config.rollout.concurrency)
        self._spec = spec
        self._calls = calls
        self._hang_seconds = config.rollout.hang_seconds
        self._isolated = config.rollout.isolate_agents
        self._current: Host | None = None

    async def make(self) -> Any:
        """A new agent."""
        agent = HostedAgent(self)
        agent.methods = await self.ask(agent, "methods")
        return agent

    async def ask(
        self, agent: HostedAgent, name: str, *arguments: object, idle_seconds: Callable[[], float] | None = None
    ) -> Any:
        """The result of one of an agent's methods, or an attribute. An agent of an earlier host is made anew."""
        if name != "run":  # `run` is retried by the caller, which must make a new session for it
            with suppress(NeedsOwnProcess):  # another agent may be the cause
                return await self._ask(agent, (name, arguments), idle_seconds)
        return await self._ask(agent, (name, arguments), idle_seconds)

    async def _ask(self, agent: HostedAgent, message: object, idle_seconds: Callable[[], float] | None) -> Any:
        host = self._current = self._current or Host(self._spec, isolated=self._isolated)
        if not agent.connection or agent.connection not in host.connections:
            agent.close()
            agent.connection = host.connect()
        began = time.monotonic()
        host.busy += 1
        try:
            return await self._exchange(agent.connection, message, idle_seconds or (lambda: time.monotonic() - began))
        except (EnvHang, NeedsOwnProcess) as fault:
            if isinstance(fault, NeedsOwnProcess) and not self._isolated:
                logger.warning("there is %s, so from now on each agent gets a process of its own", fault)
                self._isolated = True
            if host is self._current:
                self._current = None
            raise
        finally:
            host.busy -= 1
            if host is not self._current and not host.busy:
                host.close()

    def close(self) -> None:
        """Close the agents, and wait for that."""
        if self._current:
            self._current.close()
            self._current.ending.join()

    async def _exchange(self, connection: Connection, message: object, idle_seconds: Callable[[], float]) -> Any:
        events = asyncio.get_running_loop()
        answered = asyncio.Event()
        descriptor = connection.fileno()
        events.add_reader(descriptor, answered.set)
        try:
            connection.send(message)
            await self._calls.watch(answered, idle_seconds, self._hang_seconds)
            return receive(connection)
        except (EOFError, ConnectionError):
            raise NeedsOwnProcess("an agent whose process ended") from None
        finally:
            events.remove_reader(descriptor)


def _raise_descriptor_limit(agents: int) -> None:
    """Take what the system allows in place of the usual 1,024. A host inherits it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(hard, MOST_DESCRIPTORS))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    if DESCRIPTORS_PER_AGENT * agents > limit:
        raise ConfigError(
            f"rollout.concurrency={agents} agents need {DESCRIPTORS_PER_AGENT * agents} file descriptors, and a "
            f"process may have {limit}. Lower it, or raise `ulimit -Hn`"
        )
