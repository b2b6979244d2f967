"""The time that credit takes at paper scale: 6,400 states, 4,096 rows, and a TabPFN of v2's size with random weights.

    python -m benchmarks.credit [--device cuda] [--ensemble 8]

`snapshot` is spent while the learner works. `score` holds up the round; it includes encoding every new text.
"""

import argparse
import json
import random
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import envs
from benchmarks.random_tabpfn import write_random_v2
from envs import Turn
from t2spo_ray.config import CreditConfig, EnvConfig, EstimatorConfig, GeneratorConfig
from t2spo_ray.method.estimator.history import steps_to_success
from t2spo_ray.method.t2spo import DistanceEstimator
from t2spo_ray.types import NO_REPLY, Assignment, Episode, Step


def wandering(round: int, config: EstimatorConfig) -> list[Episode]:
    """16 groups of 8 random walks of 50 steps, in rooms of real size. All count as successes, to fill the history."""
    env_spec = envs.load(EnvConfig(data="generated", generator=GeneratorConfig(receptacles=30, objects=40)))
    prompter, rng, episodes = env_spec.prompter(think=False), random.Random(round), []
    with closing(env_spec.make()) as env:
        for group, task in enumerate(rng.sample(env.tasks("train"), 16)):
            for member in range(8):
                now, steps = env.reset(task), []
                past: list[Turn] = []
                for _ in range(50):
                    state, action = prompter.state(past, now), rng.choice(now.actions)
                    texts = tuple(state[field] for field in config.state_fields)
                    steps.append(Step(now.text, texts, NO_REPLY.ids, NO_REPLY, "", action, False, True, 0))
                    past.append(Turn(now.text, action))
                    now = env.step(action)
                episodes.append(Episode(Assignment(task, round, group, member, 0, 1.0), steps, "success", now.text))
    return episodes


def seconds(device: str, ensemble: int = 8) -> dict[str, float]:
    with TemporaryDirectory() as folder:
        config = EstimatorConfig(checkpoint=str(write_random_v2(Path(folder))), ensemble=ensemble)
        memory = DistanceEstimator(config, CreditConfig(), lambda batch: steps_to_success(batch.episodes), device)
    memory.seed(wandering(0, config))
    batch, began = wandering(1, config), time.perf_counter()
    memory.snapshot()
    built = time.perf_counter()
    memory.score(batch)
    return {"snapshot": built - began, "score": time.perf_counter() - built}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--ensemble", type=int, default=8)
    args = parser.parse_args()
    print(json.dumps({key: round(value, 1) for key, value in seconds(args.device, args.ensemble).items()}))


if __name__ == "__main__":
    main()
