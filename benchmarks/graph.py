"""The time and memory that `t2spo-graph` takes for a round, with mini-pfn on one core, beside `graph`'s.

    OMP_NUM_THREADS=1 python -m benchmarks.graph

The episodes are the untrained log-linear player's, of up to 50 steps in rooms of real size. Three rounds fill the
history first. The time includes building the snapshot.
"""

import json
import resource
import time

from envs.alfworld import AlfWorld
from envs.alfworld.player import LogLinearPlayer
from t2spo_ray.config import GeneratorConfig
from t2spo_ray.config.loading import load_config, override
from t2spo_ray.method.runner import AlgorithmRunner
from t2spo_ray.runs.schedule import training_round


def main() -> None:
    env = AlfWorld("generated", generator=GeneratorConfig(receptacles=30, objects=40))
    player, config = LogLinearPlayer(env, 50, ()), load_config(None, ["estimator.checkpoint=mini-pfn"])
    runners = {name: AlgorithmRunner(override(config, [f"algorithm.name={name}"])) for name in ("graph", "t2spo-graph")}
    for round, tasks in enumerate([16, 16, 16, 16, 160], 1):
        assignments = training_round(env.tasks("train"), round, override(config, [f"rollout.tasks={tasks}"]))
        episodes = [*map(player.play, assignments)]
        found: dict[str, float] = {"episodes": len(episodes), "steps": sum(len(each.steps) for each in episodes)}
        for name, runner in runners.items():
            began = time.process_time()
            runner.advantages(episodes)
            found[f"{name} seconds"] = time.process_time() - began
        found["history rows"] = runner.metrics["estimator/history_rows"]
        found["peak GiB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        if round > 3:
            print(json.dumps(found))


if __name__ == "__main__":
    main()
