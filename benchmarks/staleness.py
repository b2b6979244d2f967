"""What playing ahead costs: the held-out area at equal episodes, with rollout.staleness=4 and on-policy.

    python -m benchmarks.staleness OUT

Both are runs of the default algorithm in the small rooms, from one warm start. Finished runs in OUT are kept.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.comparison import Run
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.studies.compare import Arm, summary

SETTINGS = ("run.rounds=16", "eval.samples=8")
"""With one episode for each held-out task, the evaluation's own noise in a seed's difference would be 3 points."""
SEEDS = range(5)


def arm(out: Path, staleness: int) -> Arm:
    name = f"t2spo-gae run.ray={staleness > 0} rollout.staleness={staleness}"
    runs = [Run(out, "benchmarks/roles.yaml", SETTINGS, name, seed) for seed in SEEDS]
    curves = [run.curve() for run in runs]
    ages = [line["system/staleness"] for run in runs for line in RunFolder(run.place).metrics()[1:]]
    label = f"staleness {staleness} (a batch's oldest step: {np.mean(ages):.1f})" if staleness else "on-policy"
    return Arm(label, [*SEEDS], np.array([*curves[0]], float), np.array([[*curve.values()] for curve in curves]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=lambda name: Path(name).absolute())
    out = parser.parse_args().out
    print(summary([arm(out, 0), arm(out, 4)]))


if __name__ == "__main__":
    main()
