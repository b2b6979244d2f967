"""Trains every algorithm alike over seeds on each testbed, and writes their tables into docs/results.md.

    python -m benchmarks.comparison OUT ALFWORLD WEBSHOP [--testbeds NAME ...] [--jobs 2]

From the project's root. ALFWORLD and WEBSHOP are the data folders. Finished runs in OUT are kept, so the command can be
stopped and given again. Tuning has its own seeds, its own training tasks and its own held-out split.
"""

import argparse
import json
import multiprocessing
import os
import re
import shlex
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
from filelock import FileLock

from actors.driver.screening import learning_curve
from t2spo_ray.cli.rules import arm_config
from t2spo_ray.config.loading import load_config
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.studies.compare import Arm, arms, plot, summary
from t2spo_ray.studies.tables import table
from t2spo_ray.types import Floats

PAGE = Path(__file__).parents[1] / "docs/results.md"
FIRST_TUNING_SEED = 2000
ROUNDS_IN_A_POINT = 2
TRAINING_PHASES = ("rollout", "read", "credit", "update", "broadcast")
ARMS = {name: name for name in ("grpo", "gigpo", "t2spo-gae")}
"""By label: the algorithm, and any settings of its own."""
SHOP_ARMS = ARMS | {"no spread": "benchmarks/arms.py:NoSpread"}
PLAYER_ARMS = ARMS | {"no estimator": "benchmarks/arms.py:NoEstimator", "t2spo-graph": "t2spo-graph"}


@dataclass(frozen=True)
class Testbed:
    """A setting. Its recipe is None for the log-linear player."""

    recipe: str | None
    settings: str
    seeds: range
    arms: dict[str, str] = field(default_factory=ARMS.copy)


SHOP = "env.data={webshop} run.ray=false rollout.workers=1 learner.threads=1 wandb.mode=disabled run.rounds=24 "
SHOP += "rollout.tasks=8 rollout.group_size=4 learner.old_logprobs=sampler algorithm.entropy=0 "
SHOP += "algorithm.feedback=score eval.every=8"
LAKE = "env.name=gym:FrozenLake-v1 env.max_steps=16 run.rounds=20 "
LAKE += "'env.options={{map_name: 4x4, is_slippery: false, reward_schedule: [1, 0, -0.01]}}'"
LAVA = "env.name=gym:MiniGrid-LavaGapS5-v0 env.max_steps=12 run.rounds=16"
TESTBEDS = {
    "lake": Testbed("benchmarks/games.yaml", LAKE, range(3)),
    "lava": Testbed("benchmarks/games.yaml", LAVA, range(3)),
    "pixels": Testbed("benchmarks/pixels.yaml", "", range(3), {name: name for name in ("grpo", "t2spo-gae")}),
    "player": Testbed(None, "env.data={alfworld} env.split=valid_train eval.every=12", range(8), PLAYER_ARMS),
    "rooms": Testbed("benchmarks/roles-hard.yaml", "", range(3)),
    "webshop": Testbed("webshop-laptop", SHOP, range(20, 28), SHOP_ARMS),  # designed on 0 to 11
}
PLAYER_TUNING = Testbed(
    None,
    "env.data={alfworld} eval.split=valid_unseen eval.every=18",
    range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + 3),
    PLAYER_ARMS,
)
PLAYER_RATES = (0.1, 0.2, 0.4, 0.8)


@dataclass(frozen=True)
class Run:
    """One arm on one seed, in the folder of its testbed."""

    folder: Path
    recipe: str | None
    settings: tuple[str, ...]
    arm: str
    seed: int
    seconds: float | None = None
    """If set, the run ends once it has trained for this long, and its curve is by seconds."""
    level: float | None = None
    """If set, the run ends once its held-out success is this high."""

    @property
    def place(self) -> Path:
        return self.folder / re.sub(r"[^\w.]+", "-", f"{self.arm} seed {self.seed}")

    def curve(self) -> dict[int, float]:
        """Success by training episodes, from the file of an earlier call if there is one."""
        file = Path(f"{self.place}.json")
        if not file.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            settings = [*self.settings, f"run.seed={self.seed}"]
            found = self._train(settings) if self.recipe else learning_curve(arm_config(self.arm, settings))
            file.write_text(json.dumps([*found.items()]))
            print(self.folder.name, self.place.name, np.round([*found.values()], 2), flush=True)
        return dict(json.loads(file.read_text()))

    def _is_over(self, run: RunFolder) -> bool:
        success = run.metrics()[-1].get("eval/success", 0)
        return training_seconds(run)[-1] >= (self.seconds or np.inf) or success >= (self.level or np.inf)

    def _train(self, settings: list[str]) -> dict[int, float]:
        """Train the language model. All runs of a testbed start from one warm start.

        The run's times are CPU seconds of its one thread, which other processes hardly change.
        """
        from actors.driver import launch

        name, *own = self.arm.split()
        shutil.rmtree(self.place, ignore_errors=True)
        cpu_clock = patch("t2spo_ray.monitoring.tracker.time", perf_counter=time.process_time)
        time_limit = patch.object(RunFolder, "is_out_of_patience", lambda run, _: self._is_over(run))
        with Path(f"{self.place}.log").open("w") as log, redirect_stdout(log), cpu_clock, time_limit:
            start = [f"run.dir={self.place}"]
            if load_config(self.recipe, self.settings).warmstart.steps:
                start += from_warm_start(warm_start(self.folder / "warm", self.recipe, self.settings))
            launch.train(load_config(self.recipe, [*settings, *start, f"algorithm.name={name}", *own]))
        shutil.rmtree(self.place / "checkpoints")
        run = RunFolder(self.place)
        if self.seconds:
            success = [line["train/success"] for line in run.metrics()[1:]]
            return dict(zip(training_seconds(run)[1:], success, strict=True))
        if not run.required_config().eval.every:
            return training_curve(run)
        (arm,) = arms([run])
        return dict(zip(map(int, arm.episodes), arm.success[0].tolist(), strict=True))


def warm_start(folder: Path, recipe: str | None, settings: Sequence[str]) -> Path:
    """The model of a warm start in this run folder, which is made on the first call."""
    from actors.driver import launch

    with FileLock(f"{folder}.lock"):
        if not (folder / "warmstart").exists():
            launch.warmstart(load_config(recipe, [*settings, f"run.dir={folder}", "run.resume=true"]))
    return folder / "warmstart"


def from_warm_start(model: Path) -> list[str]:
    """The overrides with which a run starts from a warm start that is already made."""
    return [f"model.name={model}", "warmstart.steps=0", "warmstart.data=null"]


def training_seconds(run: RunFolder) -> Floats:
    """The seconds of training up to the end of each round, from round 0. Evaluations and checkpoints do not count."""
    return np.cumsum([sum(line.get(f"time/{phase}", 0) for phase in TRAINING_PHASES) for line in run.metrics()])


def evaluation_seconds(run: RunFolder) -> Floats:
    """The seconds of training before each evaluation."""
    return training_seconds(run)[["eval/success" in line for line in run.metrics()]]


def training_curve(run: RunFolder) -> dict[int, float]:
    """The success of the training episodes, for a game that has too few states to hold any out."""
    lines = run.metrics()[1:]
    success = np.reshape([line["train/success"] for line in lines], (-1, ROUNDS_IN_A_POINT)).mean(axis=1)
    episodes = np.cumsum([line["train/episodes"] for line in lines])[ROUNDS_IN_A_POINT - 1 :: ROUNDS_IN_A_POINT]
    return dict(zip(map(int, episodes), success.tolist(), strict=True))


def runs_of(args: argparse.Namespace, name: str, bed: Testbed) -> list[Run]:
    settings = tuple(each.format(**vars(args)) for each in shlex.split(bed.settings))
    return [Run(args.out / name, bed.recipe, settings, arm, seed) for seed in bed.seeds for arm in bed.arms.values()]


def train(pool: ProcessPoolExecutor, args: argparse.Namespace, name: str, bed: Testbed) -> list[Arm]:
    """Each arm of a testbed, over its seeds."""
    curves = [*pool.map(Run.curve, runs_of(args, name, bed))]
    success = np.array([[*curve.values()] for curve in curves]).reshape(len(bed.seeds), len(bed.arms), -1)
    episodes = np.array([*curves[0]], float)
    return [Arm(label, [*bed.seeds], episodes, success[:, at]) for at, label in enumerate(bed.arms)]


def tuned_player(pool: ProcessPoolExecutor, args: argparse.Namespace) -> Testbed:
    """The player's testbed, with each arm at the learning rate that had the largest area under the curve."""
    plain = PLAYER_TUNING.arms
    trials = {f"{label} {rate}": f"{arm} learner.lr={rate}" for label, arm in plain.items() for rate in PLAYER_RATES}
    found = train(pool, args, "tuning", replace(PLAYER_TUNING, arms=trials))
    areas = np.array([arm.area.mean() for arm in found]).reshape(len(plain), len(PLAYER_RATES))
    rows = [[label, *(f"{area:.1%}" for area in row)] for label, row in zip(plain, areas, strict=True)]
    fill("tuning", table(["area under the curve", *(f"learner.lr={rate}" for rate in PLAYER_RATES)], rows))
    best = dict(zip(plain, np.take(PLAYER_RATES, areas.argmax(axis=1)), strict=True))
    return replace(TESTBEDS["player"], arms={label: f"{arm} learner.lr={best[label]}" for label, arm in plain.items()})


def credit_cost(args: argparse.Namespace, name: str, bed: Testbed) -> str:
    """What `t2spo-gae` spends on hidden states and credit, as a sentence. GRPO's share is that of the episode file."""

    def share(label: str) -> float:
        runs = [run for run in runs_of(args, name, bed) if run.arm == bed.arms[label]]
        lines = [line for run in runs for line in RunFolder(run.place).metrics()[1:]]
        credit = sum(line["time/read"] + line["time/credit"] for line in lines)
        rest = sum(line["time/rollout"] + line["time/update"] + line["time/broadcast"] for line in lines)
        return credit / (credit + rest)

    return f"Hidden states and credit take {share('t2spo-gae') - share('grpo'):.0%} of a `t2spo-gae` round."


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
            bed = tuned_player(pool, args) if name == "player" else TESTBEDS[name]
            found = train(pool, args, name, bed)
            if name == "rooms":
                plot(found, PAGE.with_name(f"results-{name}.svg"))
            cost = f"\n\n{credit_cost(args, name, bed)}" if bed.recipe else ""
            fill(name, summary(found) + cost)


if __name__ == "__main__":
    main()
