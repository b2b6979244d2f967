"""Tasks that are the rows of `env.tasks.train`, `env.tasks.valid` and `env.tasks.test`."""

import hashlib
from collections.abc import Collection, Hashable, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path

from pydantic_core import from_json, to_json

from envs.conversations import Conversation, prompt_key
from envs.row_images import COLUMN, Load, RowImages, unread, with_images
from envs.rows import Row, read_rows
from t2spo_ray.config.env import TasksConfig
from t2spo_ray.errors import ConfigError
from t2spo_ray.pictures import Picture
from t2spo_ray.types import Message

MIN_DISTINCT = 0.98


def tell_tasks_apart(prompts: Collection[Hashable]) -> bool:
    """Whether some tasks' prompts differ so often that a prompt stands for its task.

    In a game with few openings, or with a hidden state, tasks that start alike are still different tasks.
    """
    return len({*prompts}) >= max(2, MIN_DISTINCT * len(prompts))


def prompt_messages(row: Row, load: Load = Picture.of) -> list[Message]:
    """The messages of a row's `prompt`, with its images. A prompt that is no text or chat raises a `ValueError`."""
    prompt = row.get("prompt")
    if isinstance(prompt, str) and prompt.strip():
        prompt = [{"role": "user", "content": prompt}]
        if not row.get(COLUMN):
            return prompt
    if not isinstance(prompt, list):
        raise ValueError(f"`prompt` must be a text or a list of messages, and is {prompt!r:.40}. The row has {[*row]}")
    return Conversation(messages=with_images(prompt, row.get(COLUMN, ()), load)).for_template()


class TaskFiles:
    """The rows of each split, under ids such as `train:17`. With `needs_prompts`, each must have a `prompt`."""

    def __init__(self, config: TasksConfig, *, needs_prompts: bool = False) -> None:
        self._sources = config.model_dump(exclude_none=True)
        self._needs_prompts = needs_prompts
        self._images = RowImages()
        self._prompt_hashes: dict[bytes, int] = {}
        """By row that has a prompt. They are found as the rows are read, which spares a large file a second pass."""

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
        # A worker only plays rows, so it need not read every image to tell them apart.
        return self._images.given(from_json(self._stored(task, vars(self).get("_rows") or self._rows_with_paths)))

    def _stored(self, task: str, splits: dict[str, list[bytes]]) -> bytes:
        split, _, number = task.partition(":")
        rows = splits.get(split, [])
        if not (number.isdecimal() and 1 <= int(number) <= len(rows)):
            raise ConfigError(f"env.tasks has no task {task!r}. The ids are train:1, train:2, … and test:1, …")
        return rows[int(number) - 1]

    def held_out_prompts(self) -> set[int]:
        """The hash of each validation or test row's `prompt_key`."""
        return {self._prompt_hashes[row] for row in self.held_out() if row in self._prompt_hashes}

    def with_same_prompts(self, train: Sequence[str], held_out: Sequence[str]) -> set[str]:
        """The training tasks that have a held-out one's `prompt`.

        With `env.reward` the policy sees nothing else. A class may show it other columns too.
        """
        ours, theirs = (
            [self._prompt_hashes.get(self._stored(task, self._rows)) for task in each] for each in (train, held_out)
        )
        if not (self._needs_prompts or tell_tasks_apart(ours) or tell_tasks_apart(theirs)):
            return set()
        barred = {*theirs} - {None}
        return {task for task, prompt in zip(train, ours, strict=True) if prompt in barred}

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
        return self._read(images=True)

    @cached_property
    def _rows_with_paths(self) -> dict[str, list[bytes]]:
        return self._read(images=False)

    def _read(self, *, images: bool) -> dict[str, list[bytes]]:
        return {
            split: read_rows(
                f"env.tasks.{split}", source, partial(self._encode, Path(source).expanduser().parent, images), split
            )
            for split, source in self._sources.items()
        }

    def _encode(self, folder: Path, images: bool, row: Row) -> bytes:
        row = self._images.taken(row, folder, read=images)
        encoded = to_json(dict(sorted(row.items())))
        if images:  # a worker only plays rows, which the driver has checked
            with nullcontext() if self._needs_prompts else suppress(ValueError):
                messages = prompt_messages(row, unread)
                if key := prompt_key(messages):
                    self._prompt_hashes[encoded] = hash(key)
                if messages[-1]["role"] not in ("user", "tool"):
                    raise ValueError("the last message of `prompt` must be one that the policy can answer")
        return encoded
