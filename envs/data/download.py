"""Downloads, which are kept only if their checksum is right."""

from dataclasses import dataclass, replace
from pathlib import Path

import pooch

from t2spo_ray.errors import ConfigError, DataError

TIMEOUT_SECONDS = 60
_ELSEWHERE = "Give another host with --mirror URL, or files that you have with --from PATH."


@dataclass(frozen=True)
class Remote:
    """A file to download, with its hash."""

    name: str
    url: str
    sha256: str

    def at(self, mirror: str | None) -> "Remote":
        if mirror and not mirror.startswith(("http://", "https://")):
            raise ConfigError(f"--mirror {mirror} is not an http or https URL. For files on disk, use --from.")
        return replace(self, url=f"{mirror.rstrip('/')}/{self.name}") if mirror else self


def download(remote: Remote, folder: Path) -> Path:
    """Download a file into a folder unless it is there, and return its path."""
    pooch.get_logger().setLevel("WARNING")  # it would log a mirror's URL, which may hold a password
    downloader = pooch.HTTPDownloader(progressbar=True, timeout=TIMEOUT_SECONDS)
    try:
        return Path(pooch.retrieve(remote.url, f"sha256:{remote.sha256}", remote.name, folder, downloader=downloader))
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot download {remote.url} into {folder}: {error}\n{_ELSEWHERE}") from error
