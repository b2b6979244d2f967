"""Task ids. `17` is the goal at index 17 of the fixed shuffle; `1000:17` is that of the shuffle with seed 1000."""

import re

from envs.webshop.goals import SEED
from t2spo_ray.config import WebShopConfig
from t2spo_ray.errors import DataError

TEST_GOALS = 500
VALID_GOALS = 1000
PEER_GROUPS = 16
PEER_VALIDATORS = 128
PEER_VALIDATION_SEED = 1000
"""verl-agent has a shuffle for each group of a round and for each validation worker, seeded 1000 further on."""

_TASK = re.compile(r"(?:([0-9]{1,10}):)?([0-9]{1,12})")


def split_tasks(split: str, goals: int, config: WebShopConfig) -> list[str]:
    """The ids of a split's tasks, in a catalogue with this many goals."""
    every = range(goals)
    edge = TEST_GOALS + VALID_GOALS
    if config.shuffle == "fixed":
        splits = {"train": every[edge:], "valid": every[TEST_GOALS:edge], "test": every[:TEST_GOALS]}
    else:
        splits = {"train": every[TEST_GOALS:], "test": every[:TEST_GOALS]}
    if split not in splits:
        raise DataError(f"WebShop has no split {split!r}. Choose one of: {', '.join(splits)}.")
    if not (indices := splits[split]):
        hint = " They are in items_human_ins.json, and nearly all need the full catalogue." * (config.goals == "human")
        raise DataError(f"The split {split!r} is empty: this catalogue has only {goals} {config.goals} goals.{hint}")
    if config.shuffle == "fixed":
        return [*map(str, indices)]
    if split == "train":
        return [f"{config.seed + group}:{index}" for index in indices for group in range(PEER_GROUPS)]
    return [f"{config.seed + PEER_VALIDATION_SEED + index % PEER_VALIDATORS}:{index}" for index in indices]


def parse_task(task: str, goals: int) -> tuple[int, int]:
    """The goal's index, and the seed of its shuffle."""
    match = _TASK.fullmatch(str(task))
    if not match or int(match[2]) >= goals:
        raise DataError(f"Unknown WebShop task {task!r}. Use an id from tasks(split): an index below {goals}.")
    return int(match[2]), int(match[1] or SEED)
