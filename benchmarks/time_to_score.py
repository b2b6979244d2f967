"""The seconds until TRL's GRPO and our default reach the same held-out success, from one start, on one core.

    python -m benchmarks.time_to_score OUT

The task is the small rooms. Each side takes the learning rate with which it ends best on another seed, scored on other
games. The score to reach is TRL's mean at its end. Rollout, credit, the update and our episode files count; starting
and evaluating do not. Finished runs in OUT are kept.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

from benchmarks.comparison import FIRST_TUNING_SEED, Run
from benchmarks.trl_training import trl_curve
from t2spo_ray.config.loading import load_config
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.studies.compare import Arm

RECIPE = "benchmarks/roles.yaml"
SETTINGS = ("run.rounds=16", "learner.minibatch=160", "eval.every=4")
TUNING = ("eval.split=valid_unseen", "eval.every=16")
RATES = (2.5e-4, 5e-4, 1e-3)
SEEDS = range(3)

Curve = dict[float, float]


def ours(out: Path, seed: int, *settings: str) -> Curve:
    run = Run(out, RECIPE, SETTINGS, " ".join(["t2spo-gae", *settings]), seed)
    run.curve()
    lines = RunFolder(run.place).metrics()
    seconds = np.cumsum([0, *(line["time/round"] - line.get("time/eval", 0) for line in lines[1:])])
    return {at: line["eval/success"] for at, line in zip(seconds, lines, strict=True) if "eval/success" in line}


def trl(out: Path, seed: int, *settings: str) -> Curve:
    file = out / f"trl {' '.join(settings)} seed {seed}.json"
    if not file.exists():
        start = [f"model.name={out}/warm/warmstart", "warmstart.steps=0", f"run.seed={seed}"]
        file.write_text(json.dumps([*trl_curve(load_config(RECIPE, [*SETTINGS, *settings, *start])).items()]))
    return dict(json.loads(file.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=lambda name: Path(name).absolute())
    out = parser.parse_args().out
    torch.set_num_threads(1)
    means = []
    for side in (ours, trl):  # ours makes the warm start
        finals = [[*side(out, FIRST_TUNING_SEED, f"learner.lr={rate}", *TUNING).values()][-1] for rate in RATES]
        rate = RATES[int(np.argmax(finals))]
        curves = [side(out, seed, f"learner.lr={rate}") for seed in SEEDS]
        seconds = np.mean([[*curve] for curve in curves], axis=0)
        success = np.mean([[*curve.values()] for curve in curves], axis=0)
        print(side.__name__, "tuning", np.round(finals, 2), "lr", rate, seconds.round(), success.round(3), flush=True)
        means.append(Arm(side.__name__, [0], seconds, success[None]))
    level = means[1].success[0, -1]
    our_seconds, trl_seconds = (min(arm.needed(level), default=np.inf) for arm in means)
    found = {"success": level, "ours": our_seconds, "trl": trl_seconds, "ratio": trl_seconds / our_seconds}
    print(json.dumps({key: round(float(value), 2) for key, value in found.items()}))


if __name__ == "__main__":
    main()
