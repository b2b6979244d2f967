"""How a round's rollouts speed up with more workers, through Ray and the real dispatcher.

    python -m benchmarks.workers POLICY    2 workers against 1, a core each, on the quickstart's games
    python -m benchmarks.workers           32 against 1, with an engine that serves 8 requests at once and only waits

POLICY is the `warmstart` folder of a quickstart run. Each figure is the median of its rounds, after one to warm up.
"""

import argparse
import asyncio
import json
import time
from statistics import median
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np
import ray

import envs
from actors.backends.ray import cluster
from actors.backends.ray.dispatch import Dispatcher
from actors.backends.ray.pool import Worker, WorkerPool
from actors.rollout.engines import Request
from actors.rollout.loop import RolloutLoop
from actors.rollout.policies import ModelPolicy
from actors.workers import Job, RolloutActor, WeightUpdate
from actors.workers.handles import remote_pair
from t2spo_ray.config import Config
from t2spo_ray.config.loading import load_config
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.runs.schedule import Sampler
from t2spo_ray.types import Assignment, Reply

WAIT_SECONDS = 0.5
WAITING = ["rollout={tasks: 32, concurrency: 8, constrained: false}", "env.max_steps=5"]


class Waiter(RolloutActor):
    """It is its own engine, and has one token for each byte."""

    async def start(self) -> None:
        text = {"encode": lambda text: [*text.encode()], "decode": lambda ids: "<action>look</action>"}
        chat = Chat(SimpleNamespace(eos_token_id=0, chat_template=None, added_tokens_decoder={}, **text))
        self._model = ModelPolicy(self, chat, self._config)
        self.loop = RolloutLoop(self._model, self._env_spec(), self._config)

    async def generate(self, request: Request) -> Reply:
        await asyncio.sleep(WAIT_SECONDS)
        return Reply(np.ones(100, np.int32), np.zeros(100, np.float32))


class Sink:
    def copy(self, episodes: list[object]) -> tuple[list[object], None]:
        return episodes, None


def play(worker: Worker, chunk: list[Assignment]) -> Any:
    return remote_pair(worker.actor, RolloutActor.play)(chunk, WeightUpdate())


def seconds(config: Config, kind: type, rounds: int) -> float:
    env_spec, sink = envs.load(config.env), ray.remote(Sink).options(num_cpus=0).remote()
    with TemporaryDirectory() as folder:
        job, tasks = Job(config, RunFolder(folder)), env_spec.make().tasks("train")
        pool = WorkerPool(
            config.rollout, lambda peers: cluster.spawn(job, kind, config.rollout, peers), lambda: None, lambda _: None
        )
        pool.may_spawn = True
        while len(pool.ready) < config.rollout.workers:
            pool.wait()
        times = []
        for round in range(rounds + 1):
            work, began = Sampler({"": tasks}, config).assignments(round + 1), time.perf_counter()
            dispatcher = Dispatcher(pool, play, sink.copy.options(num_returns=2).remote)
            rollout = dispatcher.submit(work if round else work[: 8 * len(pool.ready)])
            while not rollout.is_done():
                dispatcher.advance(pool.ready)
            times.append(time.perf_counter() - began)
    for worker in [*pool.workers]:
        pool.drop(worker, "left")
    return median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("policy", nargs="?")
    policy = parser.parse_args().policy
    real = [f"model.name={policy}", "warmstart.steps=0", "rollout.threads=1", "rollout.tasks=32"]
    settings, kind, plan = (real, RolloutActor, {2: 5, 1: 5}) if policy else (WAITING, Waiter, {32: 5, 1: 1})
    with cluster.connect():
        found = {n: seconds(load_config(overrides=[*settings, f"rollout.workers={n}"]), kind, plan[n]) for n in plan}
    print(
        json.dumps(
            {
                "seconds": {n: round(each, 2) for n, each in found.items()},
                "speedup": round(found[1] / found[max(found)], 2),
            }
        )
    )


if __name__ == "__main__":
    main()
