"""`t2spo study rules`: algorithms side by side, with a log-linear player on ALFWorld."""

import multiprocessing
import os
import shlex
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from actors.driver.screening import learning_curve
from t2spo_ray.config import Config
from t2spo_ray.config.loading import load_config, with_settings
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.memory import Memory, require_no_learner
from t2spo_ray.studies.compare import Arm, plot, summary

SETTING = [
    "env={data: generated, generator: {receptacles: 16, objects: 16, train_games: 600, eval_games: 60}}",
    "run.rounds=36",
    "rollout={tasks: 4, group_size: 4}",
    "eval.every=9",
    "learner.lr=0.8",
    "estimator={features: words, min_support: 128}",
]
"""What differs from the config's defaults, before the user's overrides."""


def rules(
    arms: Sequence[str], overrides: Sequence[str], seeds: int, groups: Sequence[int], jobs: int, file: Path
) -> str:
    """The tables of `t2spo study rules`, one for each group size. The plot goes to `file`."""
    sized = [[f"rollout.group_size={size}"] for size in groups] or [[]]
    configs = [{arm: arm_config(arm, [*overrides, *size]) for arm in arms} for size in sized]
    for config in configs[0].values():
        require_no_learner(config)
        Memory(config)  # a fault in the last arm should not show after all the others have run
    plot([], file)  # nor should a plot that cannot be written
    tables = []
    drawn = []
    for by_arm in configs:
        found = [run_arm(arm, config, seeds, jobs) for arm, config in by_arm.items()]
        size = by_arm[arms[0]].rollout.group_size
        tables.append(f"Groups of {size}:\n\n{summary(found)}")
        drawn += [replace(arm, name=f"{arm.name}, groups of {size}") for arm in found]
    plot(drawn, file)
    return "\n\n".join([*tables, f"Held-out success: means over seeds, with 95% intervals. The plot is {file}"])


def arm_config(arm: str, overrides: Sequence[str]) -> Config:
    """The config of an arm, which is an algorithm's name and then any overrides of its own."""
    file, _, definition = arm.rpartition(":")
    try:
        # A file's name may have spaces in it.
        name, *own = [arm] if definition.isidentifier() and Path(file).is_file() else shlex.split(arm)
    except ValueError as error:
        raise ConfigError(f"cannot read the arm {arm!r}: {error}. Write it as 'graph learner.lr=0.4'") from error
    config = load_config(None, [*SETTING, *overrides, f"algorithm.name={name}", *own])
    if config.env.name != "alfworld" or config.estimator.seed_episodes or not (config.eval.every and config.run.rounds):
        raise ConfigError(
            "this study needs env.name=alfworld, run.rounds and eval.every above 0, and no estimator.seed_episodes"
        )
    return config


def run_arm(name: str, config: Config, seeds: int, jobs: int = 1) -> Arm:
    """The arm's learning curves, for `seeds` seeds from `run.seed` on."""
    numbers = [*range(config.run.seed, config.run.seed + seeds)]
    configs = [with_settings(config, {"run.seed": seed}) for seed in numbers]
    if jobs == 1:
        curves = [*map(learning_curve, configs)]
    else:
        with ProcessPoolExecutor(min(jobs, seeds), multiprocessing.get_context("spawn"), _use_one_thread) as pool:
            curves = [*pool.map(learning_curve, configs)]
    return Arm(name, numbers, np.array([*curves[0]], float), np.array([[*curve.values()] for curve in curves]))


def _use_one_thread() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # read when torch is imported
