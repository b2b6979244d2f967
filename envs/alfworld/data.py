"""Where ALFWorld's games come from: the official archive, or folders and archives that the user has."""

import json
import os
import shutil
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from envs.data.archives import archives_at, unpack
from envs.data.download import Remote, download
from envs.data.folders import build_once, cache_for, home, is_filled
from t2spo_ray.errors import DataError

RELEASE = "json_2.1.1"
GAME_FILE = "game.tw-pddl"
GAMES = f"*/*/*/{GAME_FILE}"
GET_DATA = (
    f"Run `t2spo data alfworld`, or set env.data to a folder or archive that holds {RELEASE}, "
    "or to `generated` for games that need no files."
)
OFFICIAL = Remote(
    "json_2.1.3_tw-pddl.zip",
    "https://github.com/alfworld/alfworld/releases/download/0.4.2/json_2.1.3_tw-pddl.zip",
    "5df77ea759f2211a4106082839ddbbb790f1ba4e7d097ed732cf453f72aa36cf",
)


def default_folder() -> Path:
    """The folder of games when `env.data` is unset."""
    return Path(os.environ.get("ALFWORLD_DATA") or home() / "alfworld").expanduser().absolute()


def splits_folder(data: Path) -> Path:
    """The folder that holds the splits. Archives are unpacked into the cache, once."""
    if root := _unpacked(data):
        return root
    archives = _archives(data)
    return build_once(cache_for("alfworld", archives), partial(_unpack, archives))


def install(out: Path, source: Path | None = None, remote: Remote = OFFICIAL) -> bool:
    """Put the games into `out`, and say whether it did not have them already."""
    if _unpacked(out):
        return False
    if is_filled(out / RELEASE):
        raise DataError(f"{out / RELEASE} exists, but holds no games. Move it away, or choose a folder with --to.")
    if source and (root := _unpacked(source)):
        build_once(out / RELEASE, partial(_copy, root))
    elif source:
        build_once(out / RELEASE, partial(_unpack, _archives(source)))
    else:
        archive = download(remote, home() / "downloads")
        build_once(out / RELEASE, partial(_unpack, [archive]))
        archive.unlink()
    return True


def _unpacked(data: Path) -> Path | None:
    return next((root for root in (data / RELEASE, data) if any(root.glob(GAMES))), None)


def _archives(data: Path) -> list[Path]:
    if not data.exists():
        raise DataError(f"The ALFWorld data folder {data} does not exist. {GET_DATA}")
    archives = archives_at(data)
    if not archives:
        cause = (
            f"holds no <split>/<task>/<trial>/{GAME_FILE} files" if data.is_dir() else "is not a folder or an archive"
        )
        raise DataError(f"{data} {cause}. {GET_DATA}")
    return archives


def _unpack(archives: list[Path], out: Path) -> None:
    with TemporaryDirectory(dir=out) as name:
        for archive in archives:
            unpack(archive, Path(name), GAME_FILE.__eq__)
        games = [path for path in Path(name).rglob(GAME_FILE) if len(path.relative_to(name).parts) > 3]
        if not games:
            raise DataError(
                f"{', '.join(map(str, archives))}: no <split>/<task>/<trial>/{GAME_FILE} inside. {GET_DATA}"
            )
        for split in min(games, key=lambda path: (len(path.parts), path)).parents[3].iterdir():
            split.rename(out / split.name)
    _require_whole(out, archives[0])


def _copy(root: Path, out: Path) -> None:
    for game in root.glob(GAMES):
        copy = out / game.relative_to(root)
        copy.parent.mkdir(parents=True)
        shutil.copyfile(game, copy)
    _require_whole(out, root)


def _require_whole(root: Path, origin: Path) -> None:
    for game in root.glob(GAMES):
        try:
            json.loads(game.read_bytes())
        except ValueError as error:
            raise DataError(f"{game.relative_to(root)} in {origin} is cut short or is not JSON ({error}).") from error
