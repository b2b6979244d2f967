"""What a run folder needs from its storage. Names are relative, with `/` between their parts."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from t2spo_ray.errors import ConfigError

LOCK = ".lock"


class Store(Protocol):
    """The files of one run folder."""

    location: str

    def names(self, folder: str = "") -> list[str]:
        """What lies directly in a folder, sorted; nothing if there is no such folder."""

    def read(self, name: str) -> bytes | None:
        """A file's content, or None if there is no such file."""

    def write(self, name: str, content: bytes) -> None:
        """Write a file, whole or not at all."""

    def append(self, name: str, content: bytes) -> None:
        """Add to the end of a file."""

    def remove(self, name: str) -> None:
        """Remove a file or a whole folder, if it is there."""

    def reading(self, folder: str, without: Collection[str] = ()) -> AbstractContextManager[Path]:
        """The folder on this machine, for libraries that read files. It may lack the subfolders in `without`."""

    def writing(self, folder: str) -> AbstractContextManager[Path]:
        """A folder on this machine whose files are added to `folder` by the end. Several processes may add."""

    def draft(self, folder: str) -> str:
        """The name under which to fill a folder."""

    def publish(self, folder: str, marker: str, content: bytes) -> None:
        """Make the draft the folder. Until it is whole, `folder/marker` does not exist."""

    def locked(self) -> AbstractContextManager[None]:
        """A context that keeps other jobs out. A job that was killed does not hold the lock for long."""

    def in_use(self) -> bool:
        """Whether a job holds the lock."""


def busy(location: str) -> ConfigError:
    """The error for a folder that another job holds."""
    return ConfigError(f"run.dir: another job is writing to {location}. Stop that one, or choose another folder")
