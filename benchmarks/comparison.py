"""Tunes every algorithm alike, trains it over seeds on each testbed, and writes the tables of docs/results.md.

    python -m benchmarks.comparison OUT ALFWORLD WEBSHOP [--testbeds NAME ...] [--jobs 2]

From the project's root. ALFWORLD and WEBSHOP are the data folders. Finished runs in OUT are kept, so the command can be
stopped and given again. Tuning has its own seeds, its own training tasks and its own held-out split.
"""

import argparse
import json
import multiprocessing
import os
import re
import shutil
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from actors.driver.screening import learning_curve
from t2spo_ray.cli.rules import arm_config
from t2spo_ray.config.loading import load_config
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.studies.compare import Arm, arms, plot, summary
from t2spo_ray.studies.intervals import over_seeds
from t2spo_ray.studies.tables import table

PAGE = Path(__file__).parents[1] / "docs/results.md"
ALGORITHMS = ("grpo", "gigpo", "graph", "t2spo", "t2spo-graph")
OURS, KNN, ENCODER = "t2spo-graph", "t2spo-graph estimator.name=knn", "t2spo-graph estimator.features=encoder"
FIRST_TUNING_SEED = 2000


@dataclass(frozen=True)
class Testbed:
    """A setting. Its recipe is None for the log-linear player."""

    recipe: str | None
    settings: str
    seeds: int
    rates_from: str | None
    """The tuning run that chooses its learning rates. None if its settings or its arms have them."""
    arms: tuple[str, ...] = ALGORITHMS


PLAYER = "env.data={alfworld} env.split=valid_train"
PLAYER_TUNING = "env.data={alfworld} eval.split=valid_unseen"
OTHER_ROOMS = "env.options.games=1 eval.every=12"
EIGHTS = "rollout.group_size=8 run.rounds=18"
SHOP = "env.data={webshop} run.ray=false rollout.workers=1 learner.threads=1 wandb.mode=disabled run.rounds=24 "
SHOP += "rollout.tasks=8 rollout.group_size=4 learner.old_logprobs=sampler algorithm.entropy=0 "
SHOP += "estimator.min_support=64 estimator.features=words warmstart.mistakes=0.15"
TESTBEDS = {
    "player-4": Testbed(None, f"{PLAYER} eval.every=12", 20, "player", (*ALGORITHMS, KNN)),
    "player-8": Testbed(None, f"{PLAYER} {EIGHTS} eval.every=6", 20, "player-8"),
    "large-rooms": Testbed("benchmarks/roles-hard.yaml", "", 5, "model"),
    "small-rooms": Testbed("benchmarks/roles.yaml", "", 5, "model"),
    "webshop": Testbed("webshop-laptop", f"{SHOP} eval.every=8", 3, "webshop"),
    "features": Testbed("benchmarks/roles.yaml", f"{OTHER_ROOMS} learner.lr=1e-3", 3, None, (OURS, ENCODER)),
}
TUNING = {
    "player": (Testbed(None, f"{PLAYER_TUNING} eval.every=18", 3, None), (0.1, 0.2, 0.4, 0.8)),
    "player-8": (Testbed(None, f"{PLAYER_TUNING} {EIGHTS} eval.every=9", 3, None), (0.2, 0.4, 0.8)),
    "model": (Testbed("benchmarks/roles.yaml", OTHER_ROOMS, 1, None), (5e-4, 1e-3)),
    "webshop": (Testbed("webshop-laptop", f"{SHOP} eval.split=valid eval.every=12", 1, None), (5e-4, 1e-3)),
}


@dataclass(frozen=True)
class Run:
    """One arm on one seed, in the folder of its testbed."""

    folder: Path
    recipe: str | None
    settings: tuple[str, ...]
    arm: str
    seed: int

    def curve(self) -> dict[int, float]:
        """Held-out success by training episodes, from the file of an earlier call if there is one."""
        place = self.folder / re.sub(r"[^\w.]+", "-", f"{self.arm} seed {self.seed}")
        if not (file := Path(f"{place}.json")).exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            settings = [*self.settings, f"run.seed={self.seed}"]
            found = self._train(place, settings) if self.recipe else learning_curve(arm_config(self.arm, settings))
            file.write_text(json.dumps([*found.items()]))
            print(self.folder.name, place.name, np.round([*found.values()], 2), flush=True)
        return dict(json.loads(file.read_text()))

    def _train(self, place: Path, settings: list[str]) -> dict[int, float]:
        """Train the language model. All runs of a testbed start from one warm start."""
        from filelock import FileLock

        from actors.driver import launch

        warm, (name, *own) = self.folder / "warm", self.arm.split()
        shutil.rmtree(place, ignore_errors=True)
        with Path(f"{place}.log").open("w") as log, redirect_stdout(log):
            with FileLock(f"{warm}.lock"):
                if not (warm / "warmstart").exists():
                    launch.warmstart(load_config(self.recipe, [*self.settings, f"run.dir={warm}", "run.resume=true"]))
            start = [f"model.name={warm}/warmstart", "warmstart.steps=0", f"run.dir={place}", f"algorithm.name={name}"]
            launch.train(load_config(self.recipe, [*settings, *start, *own]))
        (arm,) = arms([RunFolder(place)])
        return dict(zip(map(int, arm.episodes), arm.success[0].tolist(), strict=True))


def train(
    pool: ProcessPoolExecutor, args: argparse.Namespace, name: str, bed: Testbed, first_seed: int = 0
) -> list[Arm]:
    """Each arm of a testbed, over its seeds."""
    seeds, settings = (
        [*range(first_seed, first_seed + bed.seeds)],
        [each.format(**vars(args)) for each in bed.settings.split()],
    )
    runs = [Run(args.out / name, bed.recipe, tuple(settings), arm, seed) for seed in seeds for arm in bed.arms]
    curves = [*pool.map(Run.curve, runs)]
    success = np.array([[*curve.values()] for curve in curves]).reshape(len(seeds), len(bed.arms), -1)
    return [Arm(arm, seeds, np.array([*curves[0]], float), success[:, at]) for at, arm in enumerate(bed.arms)]


def tune(pool: ProcessPoolExecutor, args: argparse.Namespace, name: str) -> dict[str, float]:
    """Each algorithm's learning rate: the one with the larger area under the curve."""
    bed, rates = TUNING[name]
    trials = tuple(f"{algorithm} learner.lr={rate}" for algorithm in ALGORITHMS for rate in rates)
    found = train(pool, args, f"tuning-{name}", replace(bed, arms=trials), FIRST_TUNING_SEED)
    areas = np.array([arm.area.mean() for arm in found]).reshape(len(ALGORITHMS), len(rates))
    rows = [
        [f"learner.lr={rate}", *(f"{area:.1%}" for area in column)] for rate, column in zip(rates, areas.T, strict=True)
    ]
    fill(f"tuning-{name}", table(["area under the curve", *ALGORITHMS], rows))
    return {algorithm: rates[best] for algorithm, best in zip(ALGORITHMS, areas.argmax(axis=1), strict=True)}


def leads(found: Iterable[Arm]) -> str:
    """Our area less each other arm's, paired by seed, as a sentence."""
    areas = {arm.name: 100 * arm.area for arm in found}
    each = [f"`{name}` {over_seeds(areas[OURS] - area):+.1f}" for name, area in areas.items() if name != OURS]
    return f"The lead of `{OURS}` in area, by seed, over: {'; '.join(each)}."


def fill(name: str, content: str) -> None:
    before, mark, rest = PAGE.read_text().partition(f"<!-- {name} -->\n")
    PAGE.write_text(f"{before}{mark}{content}\n{rest[rest.index('<!-- end -->') :]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("out", "alfworld", "webshop"):
        parser.add_argument(name, type=lambda name: Path(name).absolute())
    parser.add_argument("--testbeds", nargs="+", choices=TESTBEDS, default=[*TESTBEDS])
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # for the processes below
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        for name in args.testbeds:
            bed = tuned = TESTBEDS[name]
            if bed.rates_from:
                rates = tune(pool, args, bed.rates_from)
                tuned = replace(bed, arms=tuple(f"{arm} learner.lr={rates[arm.split()[0]]}" for arm in bed.arms))
            found = [
                replace(arm, name=label) for arm, label in zip(train(pool, args, name, tuned), bed.arms, strict=True)
            ]
            plot(found, PAGE.with_name(f"results-{name}.svg"))
            fill(name, f"{summary(found)}\n\n{leads(found)}")


if __name__ == "__main__":
    main()
