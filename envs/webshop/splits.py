"""Task ids. `17` is the goal at index 17 of the fixed shuffle; `1000:17` is that of the shuffle with seed 1000."""

import re
from collections.abc import Callable, Sequence
from typing import overload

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


class Tasks(Sequence[str]):
    """A sequence of task ids that are made on demand."""

    def __init__(self, numbers: range, name: Callable[[int], str] = str) -> None:
        self._numbers = numbers
        self._name = name

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        return (
            [*map(self._name, self._numbers[index])] if isinstance(index, slice) else self._name(self._numbers[index])
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and all(map(str.__eq__, self, map(str, other)))


def split_tasks(split: str, goals: int, config: WebShopConfig) -> Tasks:
    everything = range(goals)
    seed = config.seed
    if config.shuffle == "fixed":
        edge = TEST_GOALS + VALID_GOALS
        splits = {"train": everything[edge:], "valid": everything[TEST_GOALS:edge], "test": everything[:TEST_GOALS]}
        tasks = {name: Tasks(numbers) for name, numbers in splits.items()}
    else:
        pairs = range(TEST_GOALS * PEER_GROUPS, goals * PEER_GROUPS)
        tasks = {
            "train": Tasks(pairs, lambda pair: f"{seed + pair % PEER_GROUPS}:{pair // PEER_GROUPS}"),
            "test": Tasks(
                everything[:TEST_GOALS], lambda n: f"{seed + PEER_VALIDATION_SEED + n % PEER_VALIDATORS}:{n}"
            ),
        }
    if split not in tasks:
        raise DataError(f"WebShop has no split {split!r}. Choose one of: {', '.join(tasks)}.")
    if not tasks[split]:
        hint = " They are in items_human_ins.json, and nearly all need the full catalogue." * (config.goals == "human")
        raise DataError(f"The split {split!r} is empty: this catalogue has only {goals} {config.goals} goals.{hint}")
    return tasks[split]


def parse_task(task: str, goals: int) -> tuple[int, int]:
    """The goal's index, and the seed of its shuffle."""
    match = _TASK.fullmatch(str(task))
    if not match or int(match[2]) >= goals:
        raise DataError(f"Unknown WebShop task {task!r}. Use an id from tasks(split): an index below {goals}.")
    return int(match[2]), int(match[1] or SEED)
