"""Trains the small players on other people's environments, and writes their tables into docs/results.md.

    python -m benchmarks.suite OUT [--jobs 2] [--tables suite ablations]

From the project's root. Finished runs in OUT are kept, so the command can be stopped and given again.
"""

import argparse
import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from actors.driver.screening import learning_curve
from benchmarks.comparison import fill
from t2spo_ray.cli.rules import Suite, Train, trainer
from t2spo_ray.config import Config
from t2spo_ray.studies.suite import SETS

DEFAULT = "t2spo-gae"
NO_SPREAD = "benchmarks/arms.py:NoSpread"
FRESH_SEEDS = ["run.seed=100"]
ARMS = {
    "grpo": "grpo",
    "gigpo": "gigpo",
    "no estimator": "benchmarks/arms.py:NoEstimator",
    "shuffled": "benchmarks/arms.py:Shuffled",
    "no spread": NO_SPREAD,
    DEFAULT: DEFAULT,
}
ABLATIONS = {
    "no outcome": "benchmarks/arms.py:NoOutcome",
    "no deviation": "benchmarks/arms.py:NoDeviation",
    "no correction": "benchmarks/arms.py:NoCorrection",
    "no discount": f"{NO_SPREAD} algorithm.options.gamma=1",
    "no spread": NO_SPREAD,
}


class AtTheDefaultsRate(Suite):
    """The log-linear player alone. Credit has a similar size in every ablation, so one search serves them all."""

    def tables(self, train: Train) -> Iterator[str]:
        return islice(super().tables(train), 2)  # the first player's: by environment, and the means

    def _best_rate(self, arm: str, player: str, train: Train) -> float:
        return super()._best_rate("no spread", player, train)


TABLES = {
    "suite": Suite(ARMS, [*SETS["tuning"], *SETS["held-out"]], FRESH_SEEDS, seeds=8),
    "ablations": AtTheDefaultsRate(ABLATIONS, SETS["tuning"], FRESH_SEEDS, seeds=3),
}


def kept_curve(out: Path, config: Config, player: str | None) -> dict[int, float]:
    """A run's curve, from the file of an earlier call if there is one."""
    parts = (player, config.env.name, config.algorithm.name, config.algorithm.options, config.learner.lr)
    file = out / re.sub(r"[^\w.]+", "-", f"{parts} seed {config.run.seed}.json").strip("-")
    if not file.exists():
        file.write_text(json.dumps([*learning_curve(config, player).items()]))
    return dict(json.loads(file.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=[*TABLES])
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    with trainer(args.jobs, partial(kept_curve, args.out)) as train:
        for name in args.tables:
            fill(name, "\n\n".join(TABLES[name].tables(train)))


if __name__ == "__main__":
    main()
