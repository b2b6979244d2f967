"""The time and memory that `t2spo-graph` takes for a round, with mini-pfn on one core, beside `graph`'s.

    OMP_NUM_THREADS=1 python -m benchmarks.graph

The episodes are the untrained log-linear player's, of up to 50 steps in rooms of real size. Three rounds fill the
history first. Each size is timed on three new batches from that history, with the building of the snapshot.
"""

import json
import resource
import time

import numpy as np

from envs.alfworld import AlfWorld
from envs.alfworld.player import LogLinearPlayer
from t2spo_ray.config import GeneratorConfig
from t2spo_ray.config.loading import load_config, override
from t2spo_ray.method.runner import AlgorithmRunner
from t2spo_ray.runs.schedule import training_round
from t2spo_ray.types import Episode


def main() -> None:
    env = AlfWorld("generated", generator=GeneratorConfig(receptacles=30, objects=40))
    player, config = LogLinearPlayer(env, 50, ()), load_config(None, ["estimator.checkpoint=mini-pfn"])
    plain, ours = (AlgorithmRunner(override(config, [f"algorithm.name={name}"])) for name in ("graph", "t2spo-graph"))
    assert ours.memory

    def play(round: int, tasks: int) -> list[Episode]:
        assignments = training_round(env.tasks("train"), round, override(config, [f"rollout.tasks={tasks}"]))
        return [*map(player.play, assignments)]

    for round in (1, 2, 3):
        ours.advantages(play(round, 16))
    history = ours.memory.mark()
    for tasks in (16, 160):
        trials = []
        for round in (4, 5, 6):
            ours.memory.go_back(history)
            episodes = play(round, tasks)
            steps = sum(len(each.steps) for each in episodes)
            trials.append([len(episodes), steps, seconds(plain, episodes), seconds(ours, episodes)])
        names = ("episodes", "steps", "graph seconds", "t2spo-graph seconds")
        found = dict(zip(names, np.median(trials, axis=0).round(3).tolist(), strict=True))
        print(json.dumps(found | {"peak GiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}))


def seconds(runner: AlgorithmRunner, episodes: list[Episode]) -> float:
    began = time.process_time()
    runner.advantages(episodes)
    return time.process_time() - began


if __name__ == "__main__":
    main()
