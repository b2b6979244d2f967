"""Arrays and lists on disk, which all processes of a machine share through memory maps."""

import json
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def mapped(path: Path) -> NDArray[Any]:
    """A memory-mapped file as a plain array: a slice of an `np.memmap` costs several times as much."""
    return np.asarray(np.load(path, mmap_mode="r"))


def write_rows(stem: Path, rows: Iterable[object]) -> None:
    """Write one JSON value a line, and an array of where each line starts."""
    starts = array("q", [0])
    with Path(f"{stem}.jsonl").open("wb") as file:
        for row in rows:
            starts.append(starts[-1] + file.write(json.dumps(row, separators=(",", ":")).encode() + b"\n"))
    np.save(f"{stem}.starts.npy", starts)


class Rows:
    """The values that `write_rows` wrote, read on demand."""

    def __init__(self, stem: Path) -> None:
        path = Path(f"{stem}.jsonl")
        self._starts = mapped(Path(f"{stem}.starts.npy")).data
        if path.stat().st_size != self._starts[-1]:
            raise ValueError(f"{path.name} has the wrong size")
        self._bytes = np.memmap(path, mode="r").data if self._starts[-1] else memoryview(b"")

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> Any:
        return json.loads(str(self._bytes[self._starts[index] : self._starts[index + 1]], "ascii"))

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))
