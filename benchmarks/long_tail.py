"""Episodes a second when tools take log-normal times, with rollout.staleness=4 against on-policy.

    python -m benchmarks.long_tail OUT

Both are whole runs on Ray, with a tiny model and the same number of episodes in play at most. A tool call's 99th
percentile is ten times its median. The last line has the ratio.
"""

import argparse
import json
import math
import random
import time
from pathlib import Path

from benchmarks import runs
from envs import Observation

SIGMA = math.log(10) / 2.326
SETTINGS = [
    "quickstart",
    f"env.name={__file__}",
    "warmstart={steps: 5, episodes: 4, mistakes: 1}",
    "rollout={workers: 1, tasks: 8, group_size: 8, concurrency: 256}",
    "eval.every=0",
    "wandb.mode=disabled",
]
SETTLING = 5
"""Rounds that are left out at the start, while the queue fills, and as many at the end, while it drains."""


class SlowTools:
    """Four calls, of which each takes a random time."""

    blocking = True

    def __init__(self, median: float = 0.5) -> None:
        self._median = median
        self._rng = random.Random()

    def tasks(self, split: str) -> list[str]:
        return [f"{split} {number}" for number in range(1000)]

    def reset(self, task: str) -> Observation:
        self._calls: list[str] = []
        return Observation("Call 0.", ["search", "read"])

    def step(self, action: str) -> Observation:
        time.sleep(self._rng.lognormvariate(math.log(self._median), SIGMA))
        self._calls.append(action)
        done = len(self._calls) == 4
        won = done and self._calls.count("read") == 2
        return Observation(f"Call {len(self._calls)}.", ["search", "read"], done=done, success=won)


def episodes_a_second(folder: Path, staleness: int, rounds: int) -> float:
    total = rounds + 2 * SETTLING
    runs.require_success(
        runs.start(folder, [*SETTINGS, f"rollout.staleness={staleness}", f"run.rounds={total}"]), folder
    )
    steady = runs.rounds(folder)[1 + SETTLING : -SETTLING]
    return sum(line["train/episodes"] for line in steady) / sum(line["time/round"] for line in steady)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    on_policy = episodes_a_second(args.out / "on-policy", 0, args.rounds)
    stale = episodes_a_second(args.out / "stale", 4, args.rounds)
    print(
        json.dumps({"on_policy": round(on_policy, 2), "stale": round(stale, 2), "ratio": round(stale / on_policy, 2)})
    )


if __name__ == "__main__":
    main()
