"""How often to use a rollout: epochs, mini-batch sizes and refills, at equal seconds, with SmolLM2-135M-Instruct.

    python -m benchmarks.epochs OUT

From the project's root. A run's figure is its mean training success over a fixed time. All arms of a task have one
learning rate. Finished runs in OUT are kept.
"""

import os
import shlex
import sys
from pathlib import Path

import numpy as np

from benchmarks.comparison import LAKE, Run
from t2spo_ray.studies.intervals import over_seeds
from t2spo_ray.studies.tables import table

TASKS = {
    "sql": ("benchmarks/sql.yaml", "learner.lr=2e-4", 75),
    "lake": ("benchmarks/games.yaml", LAKE.format(), 100),
}
"""The recipe, the settings and the seconds of each."""
SHARED = "run.rounds=100 eval.every=0 learner.epochs=1 learner.minibatch=256"
ARMS = (
    "",
    "learner.epochs=4",
    "learner.minibatch=32",
    "rollout.refills=2",
)
SEEDS = range(3)


def areas(out: Path, task: str, arm: str) -> np.ndarray:
    """For each seed, the mean success over the task's seconds, in percent. A round's holds for as long as it takes."""
    recipe, own, seconds = TASKS[task]
    settings = tuple(shlex.split(f"{own} {SHARED}"))
    curves = [Run(out / task, recipe, settings, f"t2spo-gae {arm}", seed, seconds).curve() for seed in SEEDS]
    return np.array([np.diff(np.minimum([0, *curve], seconds)) @ [*curve.values()] for curve in curves]) * 100 / seconds


def main(out: Path) -> None:
    rows = [["1 epoch, mini-batches of 256", *(f"{areas(out, task, ARMS[0]).mean():.0f}%" for task in TASKS)]]
    for arm in ARMS[1:]:
        leads = (over_seeds(areas(out, task, arm) - areas(out, task, ARMS[0])) for task in TASKS)
        rows.append([arm, *(f"{lead:+.0f}" for lead in leads)])
    print(table(["mean success, and its change", *(f"{task}, {each[2]} s" for task, each in TASKS.items())], rows))


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    main(Path(sys.argv[1]).absolute())
