"""The adapter for the tasksets of `verifiers` 0.4: `env.name=verifiers:ID`. It is an agent."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import Context
from functools import cache
from itertools import count
from typing import Any

from envs.checked import is_metric
from envs.protocol import Endpoint, Outcome
from t2spo_ray.config.base import merge
from t2spo_ray.errors import ConfigError, TransientError
from t2spo_ray.packages import require_extra

HARNESS = "t2spo_chat"
ENDLESS_TASKS = 10_000
"""How many tasks are taken of a taskset that has no end."""
SPLITS = {"test": {0}, "valid": {1}, "train": {*range(2, 10)}}
"""A taskset has no splits, so a task's is decided by the last digit of its position."""
SHARING_EPISODES = 256
"""The most that share servers, since verifiers keeps each episode's client open until those stop."""
OUTSIDE_FAULTS = ("SandboxError", "ToolsetError", "InterceptionError", "TunnelError")


class Verifiers:
    """An installed taskset by its id, with its own tools and rewards. The options are verifiers' `env` config."""

    def __init__(self, id: str, **options: Any) -> None:
        require_extra(f"env.name=verifiers:{id}", "verifiers", "verifiers")
        self._servers, self._tasks = _load(id, json.dumps(options))

    def tasks(self, split: str) -> list[str]:
        if split not in SPLITS:
            raise ConfigError(f"There is no split {split!r}. Choose one of: {', '.join(SPLITS)}.")
        return [str(at) for at in range(len(self._tasks)) if at % 10 in SPLITS[split]]

    async def run(self, task: str, endpoint: Endpoint) -> Outcome:
        import verifiers.v1 as vf

        # The key goes in a header, since verifiers would read it from a variable that all episodes share.
        headers = {"X-Api-Key": endpoint.api_key}
        client = vf.EvalClientConfig(base_url=endpoint.base_url, api_key_var="T2SPO_UNSET", headers=headers)
        async with next(self._servers).in_use() as env:
            episode = await env.run_episode(self._tasks[int(task)], vf.ModelContext(endpoint.model, client))
        if not episode.ok:
            error = [*episode.errors, *(each for trace in episode.traces for each in trace.errors)][-1]
            kind = TransientError if error.type in OUTSIDE_FAULTS else RuntimeError
            raise kind(f"{error.type}: {error.message}")
        (trace,) = episode.traces
        numbers = trace.metrics | {name: reward.score for name, reward in trace.rewards.items() if reward}
        return Outcome(trace.reward, info=dict(item for item in numbers.items() if is_metric(*item)))


class _Servers:
    """A taskset's shared tool servers, which run while any episode is in play. Each takes seconds to start."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._episodes = 0
        self._running: AsyncExitStack | None = None
        self._changing = asyncio.Lock()

    @asynccontextmanager
    async def in_use(self) -> AsyncIterator[Any]:
        """A context that gives verifiers' environment, with its servers up."""
        async with self._changing:
            if not self._running:
                stack = AsyncExitStack()
                # Not in this episode's context, in which sending another episode's key is taken for a mistake.
                await asyncio.create_task(stack.enter_async_context(self._env.serving()), context=Context())
                self._running = stack
            self._episodes += 1
        try:
            yield self._env
        finally:
            async with self._changing:
                self._episodes -= 1
                if self._running and not self._episodes:
                    stack, self._running = self._running, None
                    await stack.aclose()


@cache
def _load(id: str, options: str) -> tuple[Iterator[_Servers], list[Any]]:
    """The servers for each episode to come, and the tasks, once in a process."""
    import verifiers.v1 as vf

    from envs.bundled import verifiers_harness

    sys.modules[HARNESS] = verifiers_harness  # verifiers finds a harness only as a top-level module
    # One server for all episodes. verifiers' default pool would start a second one in the 33rd episode's context.
    given = merge({"interception": {"type": "server"}} | json.loads(options), {"taskset": {"id": id}})
    try:
        roles = vf.resolve_env_config(json.loads(json.dumps(given))).agent_harnesses()
        if len(roles) > 1:
            raise ValueError(f"it has the agents {', '.join(roles)}, and only one can be trained")
        ((role, harness),) = roles.items()
        # verifiers' defaults are a shell for the model, in a paid sandbox. A chat with the task's tools needs neither.
        if harness.id == "bash" and "harness" not in given.get(role, {}):
            given = merge({role: {"harness": {"id": HARNESS}, "runtime": {"type": "subprocess"}}}, given)
        elif "runtime" not in given.get(role, {}):
            raise ValueError(f"say where its harness {harness.id} runs, as in env.options.{role}.runtime.type=docker")
        config = vf.resolve_env_config(given)
        taskset = vf.load_environment(config).taskset
    except (ImportError, ValueError) as error:
        raise ConfigError(f"env.name=verifiers:{id}: {error}") from None
    servers = (each for _ in count() for each in [_Servers(vf.load_environment(config))] * SHARING_EPISODES)
    return servers, [*(taskset if taskset.bounded else taskset.take(ENDLESS_TASKS))]
