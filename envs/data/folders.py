"""Where prepared data lives, and how it gets there whole or not at all."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from t2spo_ray.errors import DataError


def home() -> Path:
    """The folder for downloads and caches."""
    return Path(os.environ.get("T2SPO_DATA") or "~/.cache/t2spo").expanduser().absolute()


def build_once(folder: Path, fill: Callable[[Path], None]) -> Path:
    """The folder, filled by `fill` unless it has content. It is written under another name; other processes wait."""
    folder = folder.resolve()
    if is_filled(folder):
        return folder
    with writing(folder), FileLock(folder.with_name(f".{folder.name}.lock")):
        if not is_filled(folder):
            partial = folder.with_name(f".{folder.name}.partial")
            shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
            partial.mkdir()
            try:
                fill(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def cache_for(kind: str, sources: Sequence[Path]) -> Path:
    """The place for what is made from these files. A changed file gets another."""
    marks = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in sources]
    return home() / "cache" / f"{kind}-{hashlib.sha256(repr(marks).encode()).hexdigest()[:16]}"


def is_filled(folder: Path) -> bool:
    return folder.is_dir() and any(folder.iterdir())


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise DataError(
            f"Cannot make {path}: {error}. Check permissions and free space, or set T2SPO_DATA to another folder."
        ) from error
