"""Tasks that are the rows of `env.tasks.train`, `env.tasks.valid` and `env.tasks.test`."""

import hashlib
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cached_property

from pydantic_core import from_json, to_json

from envs.conversations import prompt_key
from envs.rows import Row, read_rows
from t2spo_ray.config.env import TasksConfig
from t2spo_ray.errors import ConfigError

MIN_DISTINCT = 0.98


def tell_tasks_apart(prompts: Collection[Hashable]) -> bool:
    """Whether some tasks' prompts differ so often that a prompt stands for its task.

    In a game with few openings, or with a hidden state, tasks that start alike are still different tasks.
    """
    return len({*prompts}) >= max(2, MIN_DISTINCT * len(prompts))


class TaskFiles:
    """The rows of each split, under ids such as `train:17`. `check` raises a `ValueError` for a bad row."""

    def __init__(self, config: TasksConfig, check: Callable[[Row], object] | None = None) -> None:
        self._sources = config.model_dump(exclude_none=True)
        self._check = check

    def ids(self, split: str) -> list[str]:
        """A split's ids. A training row that equals a held-out one gets that one's id, so it is not trained on."""
        if split not in self._rows:
            raise ConfigError(
                f"the split {split!r} has no file. Set env.tasks.train, and env.tasks.valid, env.tasks.test or "
                "eval.every=0"
            )
        known = self.held_out() if split == "train" else {}
        return [known.get(row) or f"{split}:{number}" for number, row in enumerate(self._rows[split], 1)]

    def held_out(self) -> dict[bytes, str]:
        """The id of each validation or test row."""
        splits = [split for split in ("valid", "test") if split in self._rows]
        return {row: f"{split}:{number}" for split in splits for number, row in enumerate(self._rows[split], 1)}

    def row(self, task: str) -> Row:
        """A new copy of a task's row."""
        split, _, number = task.partition(":")
        rows = self._rows.get(split, [])
        if not (number.isdecimal() and 1 <= int(number) <= len(rows)):
            raise ConfigError(f"env.tasks has no task {task!r}. The ids are train:1, train:2, … and test:1, …")
        return from_json(rows[int(number) - 1])

    def prompt(self, task: str) -> str:
        """The `prompt_key` of a task's `prompt`, which is empty if it has none."""
        return prompt_key(self.row(task).get("prompt"))

    def with_same_prompts(self, train: Sequence[str], held_out: Sequence[str]) -> set[str]:
        """The training tasks that have a held-out one's `prompt`.

        With `env.reward` the policy sees nothing else. A class may show it other columns too.
        """
        barred = {*map(self.prompt, held_out)} - {""}
        prompts = {task: self.prompt(task) for task in train} if barred else {}
        if not (self._check or tell_tasks_apart(prompts.values()) or tell_tasks_apart([*map(self.prompt, held_out)])):
            return set()
        return {task for task, prompt in prompts.items() if prompt in barred}

    def sha256(self) -> str:
        """The hash of all rows, whatever format they were saved in."""
        found = hashlib.sha256()
        for split, rows in self._rows.items():
            found.update(split.encode())
            for row in rows:
                found.update(row)
        return found.hexdigest()

    @cached_property
    def _rows(self) -> dict[str, list[bytes]]:
        """As JSON, which takes a fraction of the memory of a `dict`."""
        return {
            split: read_rows(f"env.tasks.{split}", source, self._encode, split)
            for split, source in self._sources.items()
        }

    def _encode(self, row: Row) -> bytes:
        if self._check:
            self._check(row)
        return to_json(dict(sorted(row.items())))
