"""`t2spo study rules`: algorithms side by side, with small players in place of a language model."""

import multiprocessing
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np

import envs
from actors.driver.screening import ROUNDS_IN_A_POINT, learning_curve
from t2spo_ray.config import Config
from t2spo_ray.config.loading import load_config, with_settings
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.memory import Memory, require_no_learner
from t2spo_ray.studies.compare import Arm, plot, summary
from t2spo_ray.studies.players import PLAYERS
from t2spo_ray.studies.suite import ENVIRONMENTS, SETS, by_environment, overall

SETTING = [
    "env={data: generated, generator: {receptacles: 16, objects: 16, train_games: 600, eval_games: 60}}",
    "run.rounds=36",
    "rollout={tasks: 4, group_size: 4}",
    "eval.every=9",
    "learner.lr=0.8",
    "estimator={features: words, min_support: 128}",
]
"""What differs from the config's defaults, before the user's overrides."""
SUITE_SETTING = ["run.rounds=40", "rollout={tasks: 8, group_size: 4}", "eval.every=0", "estimator.features=words"]
RATE_FACTORS = (0.5, 1, 2)
"""Each arm tries these multiples of a player's usual learning rate."""
TUNING_SEED = 2000

Train = Callable[[Sequence[Config], str | None], Iterable[dict[int, float]]]
"""The learning curve of each config, with a player."""


def rules(
    arms: Sequence[str], overrides: Sequence[str], seeds: int, groups: Sequence[int], jobs: int, file: Path
) -> str:
    """The tables for ALFWorld's own player, one for each group size. The plot goes to `file`."""
    sized = [[f"rollout.group_size={size}"] for size in groups] or [[]]
    configs = [{arm: arm_config(arm, [*overrides, *size]) for arm in arms} for size in sized]
    _check(configs[0].values())
    plot([], file)  # a plot that cannot be written should not show after all have run
    tables = []
    drawn = []
    with trainer(jobs) as train:
        for by_arm in configs:
            found = [run_arm(arm, config, seeds, train) for arm, config in by_arm.items()]
            size = by_arm[arms[0]].rollout.group_size
            tables.append(f"Groups of {size}:\n\n{summary(found)}")
            drawn += [replace(arm, name=f"{arm.name}, groups of {size}") for arm in found]
    plot(drawn, file)
    return "\n\n".join([*tables, f"Held-out success: means over seeds, with 95% intervals. The plot is {file}"])


@dataclass(frozen=True)
class Suite:
    """Arms on environments of the suite."""

    arms: dict[str, str]
    """By their labels."""
    environments: Sequence[str]
    overrides: Sequence[str]
    seeds: int

    def tables(self, train: Train) -> Iterator[str]:
        """The text for each player, as soon as it is known."""
        _check(self._config(arm, name) for arm, name in product(self.arms, self.environments))
        for player in PLAYERS:
            rates = {arm: self._best_rate(arm, player, train) for arm in self.arms}
            curves = {
                name: {
                    arm: run_arm(arm, self._config(arm, name, rate), self.seeds, train, player)
                    for arm, rate in rates.items()
                }
                for name in self.environments
            }
            chosen = ", ".join(f"{rate:g} for {arm}" for arm, rate in rates.items())
            yield f"The {player} player, with a learning rate of {chosen}:\n\n{by_environment(curves)}"
            outside = [name for name in curves if any(name in each for each in SETS.values())] or [*curves]
            held_out = [name for name in curves if name in SETS["held-out"]]
            for names in dict.fromkeys(map(tuple, filter(None, [outside, held_out]))):
                yield f"Means over {', '.join(names)}:\n\n{overall(curves, names)}"

    def _best_rate(self, arm: str, player: str, train: Train) -> float:
        """The arm's own learning rate, or the one with the largest area on another seed, in no held-out environment."""
        names = [name for name in self.environments if name in SETS["tuning"]]
        if "learner.lr" in (own := self._config(arm, self.environments[0])).origin.deliberate:
            return own.learner.lr

        def area(rate: float) -> float:
            configs = [self._config(arm, name, rate) for name in names or SETS["tuning"]]
            seeded = [with_settings(config, {"run.seed": TUNING_SEED}) for config in configs]
            return float(np.mean([[*curve.values()] for curve in train(seeded, player)]))

        return max((PLAYERS[player].USUAL_RATE * factor for factor in RATE_FACTORS), key=area)

    def _config(self, arm: str, environment: str, rate: float | None = None) -> Config:
        setting = [*SUITE_SETTING, f"env={{{ENVIRONMENTS[environment]}}}"]
        own = [each for each in self.overrides if environment == "webshop" or not each.startswith("env.data")]
        config = _load(self.arms[arm], [*setting, *own])
        if config.run.rounds <= ROUNDS_IN_A_POINT and not config.eval.every:
            raise ConfigError(f"a curve needs run.rounds above {ROUNDS_IN_A_POINT}, since a point takes that many")
        return with_settings(config, {"learner.lr": rate}) if rate else config


def arm_config(arm: str, overrides: Sequence[str]) -> Config:
    """The config of an arm for ALFWorld's own player."""
    config = _load(arm, [*SETTING, *overrides])
    if config.env.name != "alfworld" or not config.eval.every:
        raise ConfigError("this study needs env.name=alfworld and eval.every above 0. For other games, give --suite")
    return config


def run_arm(name: str, config: Config, seeds: int, train: Train, player: str | None = None) -> Arm:
    """The arm's learning curves, for `seeds` seeds from `run.seed` on."""
    numbers = [*range(config.run.seed, config.run.seed + seeds)]
    curves = [*train([with_settings(config, {"run.seed": seed}) for seed in numbers], player)]
    return Arm(name, numbers, np.array([*curves[0]], float), np.array([[*curve.values()] for curve in curves]))


@contextmanager
def trainer(jobs: int, curve: Callable[[Config, str | None], dict[int, float]] = learning_curve) -> Iterator[Train]:
    """A `Train` that runs this many configs at a time."""
    if jobs == 1:
        yield lambda configs, player: [curve(config, player) for config in configs]
        return
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _use_one_thread) as pool:
        yield lambda configs, player: pool.map(curve, configs, [player] * len(configs))


def _load(arm: str, settings: Sequence[str]) -> Config:
    """The config of an arm, which is an algorithm's name and then any overrides of its own."""
    file, _, definition = arm.rpartition(":")
    try:
        # A file's name may have spaces in it.
        name, *own = [arm] if definition.isidentifier() and Path(file).is_file() else shlex.split(arm)
    except ValueError as error:
        raise ConfigError(f"cannot read the arm {arm!r}: {error}. Write it as 'graph learner.lr=0.4'") from error
    config = load_config(None, [*settings, f"algorithm.name={name}", *own])
    if config.estimator.seed_episodes or not config.run.rounds:
        raise ConfigError("this study needs run.rounds above 0, and no estimator.seed_episodes")
    return config


def _check(configs: Iterable[Config]) -> None:
    """Raise now what would otherwise show only after other arms have run."""
    for config in configs:
        require_no_learner(config)
        Memory(config)
        envs.load(config.env).checked_tasks(config.env.split)


def _use_one_thread() -> None:
    from threadpoolctl import threadpool_limits

    os.environ["OMP_NUM_THREADS"] = "1"  # read when torch is imported
    threadpool_limits(1)
