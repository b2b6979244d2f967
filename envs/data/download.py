"""Downloads that go on where they stopped, and are kept only if their checksum is right."""

import hashlib
from dataclasses import dataclass, replace
from http.client import HTTPException
from pathlib import Path
from ssl import SSLError
from urllib.error import URLError
from urllib.request import Request, urlopen

from filelock import FileLock
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

from envs.data.folders import writing
from t2spo_ray.errors import ConfigError, DataError

CHUNK = 1 << 20
TIMEOUT_SECONDS = 60
_ELSEWHERE = "Give another host with --mirror URL, or files that you have with --from PATH."


@dataclass(frozen=True)
class Remote:
    """A file to download, with its size and hash."""

    name: str
    url: str
    size: int
    sha256: str

    def at(self, mirror: str | None) -> "Remote":
        if mirror and not mirror.startswith(("http://", "https://")):
            raise ConfigError(f"--mirror {mirror} is not an http or https URL. For files on disk, use --from.")
        return replace(self, url=f"{mirror.rstrip('/')}/{self.name}") if mirror else self


def download(remote: Remote, folder: Path) -> Path:
    """Download a file into a folder, and return its path.

    It gets its name once it is verified. Until then, what has arrived is in a hidden file beside it.
    """
    path, part = folder / remote.name, folder / f".{remote.name}.part"
    with writing(path), FileLock(folder / f".{remote.name}.lock"):
        if path.exists():
            path.rename(part)  # to be verified again
        if _size(part) < remote.size:
            _receive(remote, part)
        with part.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
        if found != remote.sha256:
            part.unlink()
            raise DataError(
                f"{remote.url} is not the official {remote.name}: its SHA-256 is {found}, not {remote.sha256}. "
                f"It was deleted. {_ELSEWHERE}"
            )
        part.rename(path)
    return path


def _receive(remote: Remote, part: Path) -> None:
    have = _size(part)
    request = Request(remote.url, headers={"Range": f"bytes={have}-"} if have else {})
    try:
        with urlopen(request, timeout=TIMEOUT_SECONDS) as response, _progress() as progress:
            have = have if response.status == 206 else 0  # a server may ignore the range
            chunk = response.read1(CHUNK)
            if response.headers.get_content_type() == "text/html" or (not have and chunk.lstrip().startswith(b"<")):
                raise DataError(f"{remote.url} answered with a web page in place of {remote.name}. {_ELSEWHERE}")
            if (length := response.headers["Content-Length"]) and length != str(remote.size - have):
                raise DataError(
                    f"{remote.url} is not the official {remote.name}: it sends {length} bytes, "
                    f"where {remote.size - have} are due. {_ELSEWHERE}"
                )
            task = progress.add_task(remote.name, total=remote.size, completed=have)
            with part.open("ab" if have else "wb") as file:
                while chunk and file.tell() <= remote.size:
                    progress.advance(task, file.write(chunk))
                    chunk = response.read1(CHUNK)
    except URLError as error:
        raise DataError(f"Cannot download {remote.url}: {error}. Try again later. {_ELSEWHERE}") from error
    except (HTTPException, ConnectionError, TimeoutError, SSLError) as error:
        raise _cut_short(remote, part, f" ({error!r})") from error
    if _size(part) < remote.size:
        raise _cut_short(remote, part, "")


def _cut_short(remote: Remote, part: Path, cause: str) -> DataError:
    return DataError(
        f"The download of {remote.url} stopped after {_size(part):,} of {remote.size:,} bytes{cause}. "
        "Run the command again to go on from there."
    )


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _progress() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn()
    return Progress(*columns, TransferSpeedColumn(), TimeRemainingColumn(), console=Console(stderr=True))
