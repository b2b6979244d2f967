"""Environments that each run on the main thread of a process of their own, where an alarm works and a hang can end."""

import os
import signal
from contextlib import suppress
from functools import partialmethod
from typing import Any

from actors.rollout.agents.host import receive
from actors.rollout.agents.hosted import Host
from actors.rollout.env_calls import EnvHang
from envs import Env, EnvSpec, Observation
from envs.checked import CheckedEnv


class IsolatedEnv(CheckedEnv):
    """Stands for an environment in a forked process of a host. Its methods wait for that."""

    blocking = True

    def __init__(self, host: Host, hang_seconds: float) -> None:
        self._connection = host.connect()
        self._limit: float | None = None  # the host may still be importing the user's file
        self._pid = self._ask("pid")
        self._limit = hang_seconds
        self.methods = self._ask("methods")

    def _ask(self, name: str, *arguments: object) -> Any:
        answered = False
        try:
            self._connection.send((name, arguments))
            if answered := self._connection.poll(self._limit):
                return receive(self._connection)
            raise EnvHang.timed_out(f"a call that took over rollout.hang_seconds={self._limit:g}")
        except (EOFError, ConnectionError):
            raise EnvHang.timed_out("a call that ended its process") from None
        finally:
            if self._limit and not answered:
                with suppress(ProcessLookupError):
                    os.kill(self._pid, signal.SIGKILL)

    reset = partialmethod(_ask, "reset")
    step = partialmethod(_ask, "step")
    tools = partialmethod(_ask, "tools")
    call = partialmethod(_ask, "call")
    score = partialmethod(_ask, "score")
    expert = partialmethod(_ask, "expert")
    task_type = partialmethod(_ask, "task_type")
    end_episode = partialmethod(_ask, "end_episode")

    def close(self) -> None:
        self._connection.close()


class Isolation:
    """Makes such environments, in place of their `EnvSpec`."""

    blocking = True

    def __init__(self, spec: EnvSpec, hang_seconds: float) -> None:
        self._spec = spec
        self._hang_seconds = hang_seconds
        self._host = Host(spec, isolated=True)
        self._idle: list[IsolatedEnv] = []

    def make(self) -> Any:
        if not self._spec.config.reward:
            return self._take()
        self._idle.append(self._take())  # so that the host's start does not count as a step's time
        return _PooledReward(self._spec.make(), self)

    def play_one_step(self, task: str, reply: str) -> Observation:
        """What follows the reply to a task, from any idle process."""
        env = self._take()
        env.reset(task)
        seen = env.step(reply)
        self._idle.append(env)  # after an error it is dropped, which ends its process
        return seen

    def close(self) -> None:
        self._host.close()
        self._host.ending.join()

    def _take(self) -> IsolatedEnv:
        with suppress(IndexError):
            return self._idle.pop()
        return IsolatedEnv(self._host, self._hang_seconds)


class _PooledReward:
    """The environment of `env.reward`. It holds a process only while the function runs, so a few serve all episodes."""

    blocking = True

    def __init__(self, local: Env, pool: Isolation) -> None:
        self._local = local
        self._pool = pool
        self.close = local.close

    def reset(self, task: str) -> Observation:
        self._task = task
        return self._local.reset(task)

    def step(self, reply: str) -> Observation:
        return self._pool.play_one_step(self._task, reply)
