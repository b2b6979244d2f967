"""A run folder on a file system."""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from t2spo_ray.errors import ConfigError, StorageError
from t2spo_ray.runs.store.protocol import LOCK, busy

LOCK_SECONDS = 2
"""Longer than `in_use` holds the lock."""


class LocalStore:
    """A `Store` in a folder."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.location = str(root)

    def names(self, folder: str = "") -> list[str]:
        with reporting(self._root / folder):
            return sorted(path.name for path in (self._root / folder).glob("*"))

    def read(self, name: str) -> bytes | None:
        path = self._root / name
        with reporting(path):
            return path.read_bytes() if path.is_file() else None

    def write(self, name: str, content: bytes) -> None:
        path = self._root / name
        partial = self._root / self.draft(name)
        with reporting(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(content)
            _flush(partial)
            partial.replace(path)

    def append(self, name: str, content: bytes) -> None:
        path = self._root / name
        with reporting(path), path.open("ab", buffering=0) as file:
            if file.write(content) < len(content):
                raise OSError("the write was cut short")
            os.fsync(file.fileno())

    def remove(self, name: str) -> None:
        path = self._root / name
        with reporting(path):
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)

    @contextmanager
    def reading(self, folder: str, without: Collection[str] = ()) -> Iterator[Path]:
        yield self._root / folder

    @contextmanager
    def writing(self, folder: str) -> Iterator[Path]:
        path = self._root / folder
        with reporting(path):
            if not self._root.is_dir():
                raise StorageError(f"this node cannot see {self._root}. Put run.dir on a shared file system or in S3")
            path.mkdir(parents=True, exist_ok=True)
            yield path

    def draft(self, folder: str) -> str:
        name = PurePosixPath(folder)
        return str(name.with_name(f".{name.name}.partial"))

    def publish(self, folder: str, marker: str, content: bytes) -> None:
        draft = self._root / self.draft(folder)
        path = self._root / folder
        with reporting(path):
            (draft / marker).write_bytes(content)
            for written in (*draft.rglob("*"), draft):
                _flush(written)
            draft.rename(path)
            _flush(path.parent)

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            held = FileLock(self._root / LOCK).acquire(timeout=LOCK_SECONDS)
        except Timeout:
            raise busy(self.location) from None
        except OSError as error:
            raise ConfigError(f"run.dir: cannot create {self._root}: {error.strerror}. Choose another") from error
        with held:
            yield

    def in_use(self) -> bool:
        with reporting(self._root):
            try:
                with FileLock(self._root / LOCK, timeout=0):
                    return False
            except Timeout:
                return True


@contextmanager
def reporting(path: Path) -> Iterator[None]:
    """A context that turns a failed read or write of `path` into a `StorageError`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise StorageError(
            f"cannot use {path}: {error}. Check free space and permissions, then go on with run.resume=true"
        ) from error


def _flush(path: Path) -> None:
    """Sync a path to the disk, so that a name never outlives its content when a machine loses power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
