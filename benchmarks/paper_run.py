"""Times a few real rounds of the paper's ALFWorld run, with vLLM on a GPU, and projects the whole run's hours.

    python -m benchmarks.paper_run OUT [CONFIG] [KEY=VALUE ...] [--rounds 4]

CONFIG is by default alfworld-1.5b-one-gpu. The first round is left out, as it warms up. A policy's episodes get shorter
as it learns, while the estimator's history fills, so this is a rough figure.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

from benchmarks.runs import require_success, rounds, start
from t2spo_ray.config import Config
from t2spo_ray.config.loading import load_config
from t2spo_ray.types import Metrics


def projection(lines: list[Metrics], whole: Config) -> Metrics:
    """The mean seconds of each phase of a round, and the whole run's hours, from a short run's metrics."""
    occasional = {"time/eval": whole.eval.every, "time/checkpoint": whole.run.checkpoint_every}
    phases = [key for key in lines[-1] if key.startswith("time/") and key not in (*occasional, "time/round")]
    seconds = {key.removeprefix("time/"): fmean(line[key] for line in lines[2:]) for key in phases}
    each = sum(seconds.values()) + sum(lines[-1][key] / every for key, every in occasional.items() if every)
    return seconds | {"hours": each * whole.run.rounds / 3600}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("arguments", nargs="*")
    parser.add_argument("--rounds", type=int, default=4, choices=range(2, 100), metavar="N")
    args = parser.parse_args()
    named = args.arguments and "=" not in args.arguments[0]
    recipe, *overrides = args.arguments if named else ["alfworld-1.5b-one-gpu", *args.arguments]
    whole = load_config(recipe, overrides)
    require_success(start(args.out, [recipe, *overrides, f"run.rounds={args.rounds}"]), args.out)
    print(json.dumps({key: round(value, 2) for key, value in projection(rounds(args.out), whole).items()}))


if __name__ == "__main__":
    main()
