"""Learning from a teacher, from rewards, and from both, on benchmarks/relatives.py.

    python -m benchmarks.teachers OUT

From the project's root. The teachers are copies of the student's model after SFT on a script's play. The flawed one
makes the wrong call after two sons, and so fails a quarter of the tasks. Finished runs in OUT are kept.
"""

import os
import sys
from pathlib import Path

import numpy as np

from benchmarks.comparison import ROUNDS_IN_A_POINT, Run, warm_start
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.studies.compare import Arm, summary
from t2spo_ray.studies.intervals import over_seeds
from t2spo_ray.studies.tables import table

RECIPE = "benchmarks/relatives.yaml"
SEEDS = range(3)
TEACHERS = ("right", "flawed")
ARMS = {
    "grpo": "grpo",
    "t2spo-gae": "t2spo-gae",
    "distill": "distill teacher.name={right}",
    "both": "t2spo-gae teacher.name={right}",
    "both, flawed teacher": "t2spo-gae teacher.name={flawed} teacher.fade_rounds=4",
}


def by_seconds(name: str, runs: list[Run], level: float) -> list[object]:
    """An arm's row: its mean seconds for a round, and those until its success first reached the level."""
    seconds = np.array([[line["time/round"] for line in RunFolder(run.place).metrics()[1:]] for run in runs])
    needed = []
    for run, own in zip(runs, seconds, strict=True):
        elapsed = own.cumsum()[ROUNDS_IN_A_POINT - 1 :: ROUNDS_IN_A_POINT]
        needed += Arm(name, [run.seed], elapsed, np.array([[*run.curve().values()]])).needed(level)
    reached = f"{over_seeds(needed).clipped(0, np.inf):.0f}, by {len(needed)} of {len(runs)}" if needed else "never"
    return [name, f"{seconds.mean():.1f}", reached]


def main(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    teachers = {
        name: warm_start(out / name, RECIPE, [f"env.options.demonstrator={name}", "warmstart.steps=40"])
        for name in TEACHERS
    }
    runs = {name: [Run(out, RECIPE, (), arm.format(**teachers), seed) for seed in SEEDS] for name, arm in ARMS.items()}
    for of_seed in zip(*runs.values(), strict=True):  # so that a change in the machine's speed meets all arms alike
        for run in of_seed:
            run.curve()
    found = []
    for name, own in runs.items():
        success = np.array([[*run.curve().values()] for run in own])
        found.append(Arm(name, [*SEEDS], np.array([*own[0].curve()], float), success))
    level = float(found[0].success[:, -1].mean())
    header = ["arm", "seconds a round", f"seconds to reach {level:.1%}"]
    print(f"{summary(found)}\n\n{table(header, [by_seconds(*each, level) for each in runs.items()])}")


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    main(Path(sys.argv[1]).absolute())
