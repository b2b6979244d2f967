"""Which episodes a round plays: a pure function of the run's seed and the round."""

import hashlib
from collections.abc import Sequence

import numpy as np

from t2spo_ray.config import Config
from t2spo_ray.types import Assignment


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on its parts alone, in any process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def task_stream(tasks: Sequence[str], seed: int, start: int, count: int) -> list[str]:
    """A slice of an endless stream that goes through all tasks, in a new order each time."""
    epochs = range(start // len(tasks), (start + count - 1) // len(tasks) + 1)
    orders = [np.random.default_rng(derive_seed(seed, "tasks", epoch)).permutation(len(tasks)) for epoch in epochs]
    return [tasks[index] for index in np.concatenate(orders)[start % len(tasks) :][:count]]


def training_round(tasks: Sequence[str], round: int, config: Config) -> list[Assignment]:
    """A round's assignments: a group on each of the stream's next tasks. Rounds count from 1."""
    seed = config.run.seed
    rollout = config.rollout
    return [
        Assignment(task, round, group, member, derive_seed(seed, round, group, task, member), rollout.temperature)
        for group, task in enumerate(task_stream(tasks, seed, (round - 1) * rollout.tasks, rollout.tasks))
        for member in range(rollout.group_size)
    ]


def evaluation_round(tasks: Sequence[str], round: int, config: Config) -> list[Assignment]:
    """An evaluation's assignments: `eval.samples` on every held-out task, by sorted id.

    Their seeds leave out the round, so that the same weights give the same episodes wherever they are evaluated.
    """
    seed = config.run.seed
    settings = config.eval
    return [
        Assignment(task, round, group, member, derive_seed(seed, "eval", member, task), settings.temperature, True)
        for group, task in enumerate(sorted(tasks))
        for member in range(settings.samples)
    ]
