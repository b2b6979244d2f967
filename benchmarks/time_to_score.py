"""The CPU seconds until TRL's GRPO and our default reach the same held-out success, on the README's SQL task.

    python -m benchmarks.time_to_score OUT

From the project's root. Both sides start from one warm start of SmolLM2-135M-Instruct, with the same adapters, on one
core. Both take the learning rate with which GRPO has the best training curve on another seed. That is found with our
`grpo`, which has TRL's loss and costs far less. Starting and evaluating do not count. Finished runs in OUT are kept.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np

from benchmarks.comparison import FIRST_TUNING_SEED, Run, evaluation_seconds, from_warm_start, warm_start
from t2spo_ray.config.loading import load_config
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.studies.compare import Arm

RECIPE = "benchmarks/sql.yaml"
LEVEL = 0.75
RATES = (1e-4, 2e-4, 4e-4)
SEEDS = range(3)
TRL_UPDATES = 4
"""TRL's optimizer steps in a round. We take three or four."""

Curve = dict[float, float]


def best_rate(out: Path) -> float:
    def area(rate: float) -> float:
        run = Run(out, RECIPE, (), f"grpo learner.lr={rate} eval.every=0", FIRST_TUNING_SEED)
        return sum(run.curve().values())

    return max(RATES, key=area)


def ours(out: Path, seed: int) -> Curve:
    run = Run(out, RECIPE, (), f"t2spo-gae learner.lr={best_rate(out)} eval.every=1", seed, level=LEVEL)
    success = run.curve().values()
    return dict(zip(evaluation_seconds(RunFolder(run.place)), success, strict=True))


def trl(out: Path, seed: int) -> Curve:
    file = out / f"trl-seed-{seed}.json"
    if not file.exists():
        from benchmarks.trl_training import trl_curve

        settings = [f"learner.lr={best_rate(out)}", "eval.every=1", f"run.seed={seed}"]
        config = load_config(RECIPE, [*settings, *from_warm_start(warm_start(out / "warm", RECIPE, []))])
        file.write_text(json.dumps([*trl_curve(config, TRL_UPDATES, LEVEL).items()]))
    return dict(json.loads(file.read_text()))


def main(out: Path) -> None:
    medians = []
    for side in (ours, trl):
        curves = [side(out, seed) for seed in SEEDS]
        arms = (Arm("", [0], np.array([*curve]), np.array([[*curve.values()]])) for curve in curves)
        seconds = [min(arm.needed(LEVEL), default=np.inf) for arm in arms]
        print(f"{side.__name__}: {np.round(seconds)} seconds to {LEVEL:.0%}, in {[len(c) - 1 for c in curves]} rounds")
        medians.append(np.median(seconds))
    print(f"TRL's median over ours: {medians[1] / medians[0]:.1f}")


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    main(Path(sys.argv[1]).absolute())
