"""Games stored in upstream's layout, `json_2.1.1/<split>/<task>/<trial>/game.tw-pddl`."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from envs.alfworld import dialect, pddl
from envs.alfworld.data import GAME_FILE, GET_DATA, splits_folder
from envs.alfworld.game import Game
from t2spo_ray.errors import DataError

_TEXT_KEYS = ("pddl_domain", "grammar", "pddl_problem")


class GameFiles:
    """The games of a data folder. Nothing is read until it is asked for."""

    def __init__(self, data: str | Path) -> None:
        self._data = Path(data).expanduser().absolute()

    def tasks(self, split: str) -> Sequence[str]:
        if split not in self._splits:
            raise DataError(f"{self._root} has no split {split!r}. Choose one of: {', '.join(self._splits)}.")
        return _list_split(self._root / split)

    def game(self, task: str) -> Game:
        path = self._path(task)
        status = path.stat()
        return _parse(path, (status.st_mtime_ns, status.st_size))

    def document(self, task: str) -> dict[str, str]:
        path = self._path(task)
        document = _read(path)
        with _blaming(path):
            pddl.sections(document["pddl_problem"])
        return {key: document[key] for key in _TEXT_KEYS}

    def origin(self, task: str) -> str:
        return str(self._root / task / GAME_FILE)

    @cached_property
    def _root(self) -> Path:
        return splits_folder(self._data)

    @cached_property
    def _splits(self) -> list[str]:
        return sorted(path.name for path in self._root.glob("*") if any(path.glob(f"*/*/{GAME_FILE}")))

    def _path(self, task: str) -> Path:
        parts = task.split("/")
        path = self._root / task / GAME_FILE
        # Path.is_file raises on a name that is too long, where os.path.isfile says no.
        if len(parts) != 3 or {"", ".", ".."} & set(parts) or not os.path.isfile(path):  # noqa: PTH113
            raise DataError(
                f"Unknown ALFWorld task {task!r}: there is no game at {path}. "
                "Use an id from tasks(split), of the form <split>/<task>/<trial>."
            )
        return path


@lru_cache(maxsize=32)
def _list_split(folder: Path) -> tuple[str, ...]:
    tasks = []
    for path in sorted(folder.glob(f"*/*/{GAME_FILE}")):
        task = path.parent.relative_to(folder.parent).as_posix()
        if "movable" not in task and "Sliced" not in task and _read(path).get("solvable"):
            tasks.append(task)
    if not tasks:
        raise DataError(f"No game in {folder} is marked solvable and of the six task types. {GET_DATA}")
    return tuple(sorted(tasks))


@lru_cache(maxsize=512)
def _parse(path: Path, version: tuple[int, int]) -> Game:
    """The game in a file. `version` only keys the cache, so that a replaced file is read again."""
    document = _read(path)
    with _blaming(path):
        problem = pddl.parse(document["pddl_problem"])
        wording, task = dialect.recognise(document["pddl_domain"], document["grammar"])
        return Game(problem, task, wording)


def _read(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check the file and its permissions.") from error
    except ValueError as error:
        raise _damaged(path, f"it is cut short or is not JSON ({error})") from error
    for key in _TEXT_KEYS:
        if not isinstance(document, dict) or not isinstance(document.get(key), str):
            raise _damaged(path, f"it has no {key!r} text")
    return document


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except pddl.Malformed as error:
        raise _damaged(path, str(error)) from error
    except pddl.Unsupported as error:
        raise DataError(
            f"The native engine cannot play {path}: {error}. Set env.engine=textworld to use the real package."
        ) from error


def _damaged(path: Path, cause: str) -> DataError:
    return DataError(f"The game file {path} is damaged: {cause}. Download it again, or remove its trial folder.")
