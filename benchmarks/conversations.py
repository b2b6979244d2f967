"""The bytes of a conversation in memory, in Ray's object store and on disk, for ten times the turns.

    python -m benchmarks.conversations [--turns 20]

The real rollout loop plays with SmolLM2's tokenizer and chat template, and with an engine that answers at once.
The last line has the ratios.
"""

import argparse
import asyncio
import gc
import json
import pickle
import random
import tracemalloc
from contextlib import closing

import numpy as np

import envs
from actors.rollout.engines import Request
from actors.rollout.loop import RolloutLoop
from actors.rollout.policies import ModelPolicy
from envs import Observation
from t2spo_ray.config.loading import load_config
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.hub import fetch_policy
from t2spo_ray.runs.episode_file import encode_steps, step_table
from t2spo_ray.runs.schedule import Sampler
from t2spo_ray.types import Episode, Reply

SETTINGS = [f"env.name={__file__}", "env.context=conversation", "env.reply=text", "rollout={tasks: 2, group_size: 4}"]


class Chatter:
    """Each turn has about 100 new tokens."""

    def tasks(self, split: str) -> list[str]:
        return [f"{split} 1", f"{split} 2"]

    def reset(self, task: str) -> Observation:
        return Observation(task)

    def step(self, action: str) -> Observation:
        return Observation(" ".join(str(random.randrange(10_000)) for _ in range(20)))


class Instant:
    """An engine whose replies are 30 random tokens."""

    async def generate(self, request: Request) -> Reply:
        rng = np.random.default_rng(request.seed)
        return Reply(rng.integers(100, 40_000, 30, dtype=np.int32), -rng.random(30, dtype=np.float32))


def sizes(turns: int) -> dict[str, int]:
    config = load_config("agent", [*SETTINGS, f"env.max_steps={turns}", "rollout.max_prompt_tokens=1000000"])
    chat = Chat.load(fetch_policy(config.model).folder, config)
    env_spec = envs.load(config.env)
    assignments = Sampler({"": env_spec.checked_tasks("train")}, config).assignments(1)
    episodes: list[Episode] = []

    async def play() -> None:
        with closing(RolloutLoop(ModelPolicy(Instant(), chat, config), env_spec, config)) as loop:
            episodes.extend(await loop.collect(assignments))

    tracemalloc.start()
    asyncio.run(play())
    gc.collect()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return {
        "memory": held,
        "peak": peak,
        "pickled": len(pickle.dumps(episodes)),
        "disk": len(encode_steps(step_table(episodes))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=20)
    turns = parser.parse_args().turns
    sizes(2)  # so that no import or cache counts
    short = sizes(turns)
    long = sizes(10 * turns)
    print(short, long, sep="\n")
    print(json.dumps({key: round(long[key] / short[key], 1) for key in short}))


if __name__ == "__main__":
    main()
