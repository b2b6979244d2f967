"""Where WebShop's catalogue comes from: the official files, or folders and archives that the user has."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from envs.data.archives import archives_at, unpack
from envs.data.download import Remote, download
from envs.data.folders import build_once, cache_for, home, is_filled
from envs.webshop.catalogue import FORMAT, SUMMARY, Catalogue
from envs.webshop.nouns import require_tagger
from envs.webshop.prepare import prepare
from envs.webshop.source import ENDINGS, Source, is_source_file
from t2spo_ray.config import CatalogueName
from t2spo_ray.errors import DataError

GET_DATA = "Run `t2spo data webshop`, or set env.data to a folder or archive that holds items_shuffle_1000.json."


MIRROR = "https://huggingface.co/datasets/YWZBrandon/webshop-data/resolve/ce990fff5aee388db2706f07820c578ab68e0453"
"""A third party's copy, since the authors' Google Drive links are reported dead. The hashes are the official files'."""


SHA256 = {
    "items_human_ins": "cf78667548a71786e1d9049c24b802e48e1084ad4bb021cae56ce1f6d96954a3",
    "items_ins_v2_1000": "f88a36314a397b53b3d9c3fa5878e5f7b26d35019a51ec83fbedeca61a948f6f",
    "items_shuffle_1000": "30a4765c3a327af72d9a9a95a6b2486d516f0fa1d3ecd83681901ce82a21b269",
    "items_ins_v2": "1d36af476bdb8f82a5da62bd8acdabe54cd8de2fa84010d37da5c4890feb447e",
    "items_shuffle": "2ef591d65df3af89e972ab72468eb82cbf124d876552d9f3678667edd620a6c8",
}
OFFICIAL = {
    catalogue: [
        Remote(f"{stem}.json", f"{MIRROR}/{stem}.json", SHA256[stem])
        for stem in (f"items_ins_v2{ending}", f"items_shuffle{ending}", "items_human_ins")
    ]
    for catalogue, ending in ENDINGS.items()
}


def default_folder(catalogue: CatalogueName | None) -> Path:
    return home() / ("webshop-full" if catalogue == "full" else "webshop")


def open_catalogue(data: Path, catalogue: CatalogueName | None = None) -> Catalogue:
    """The catalogue in a prepared folder, or in upstream's files, which are prepared into the cache once."""
    if not (data / SUMMARY).is_file():
        cache = cache_for(f"webshop-{FORMAT}-{catalogue or 'only'}", _files(data, catalogue))
        data = build_once(cache, partial(_prepare_from, data, catalogue))
    opened = Catalogue(data)
    found = opened.summary["catalogue"]
    if catalogue not in (None, found):
        raise DataError(f"{data} holds the {found} catalogue, and the {catalogue} one was asked for. {GET_DATA}")
    return opened


def install(out: Path, source: Path | None, catalogue: CatalogueName | None, remotes: Sequence[Remote]) -> bool:
    """Prepare the shop in `out`, and say whether it was not there already."""
    if (out / SUMMARY).is_file():
        open_catalogue(out, catalogue)
        return False
    if is_filled(out):
        raise DataError(f"{out} is not empty, and is never overwritten. Choose a new folder with --to.")
    if source and (source / SUMMARY).is_file():
        raise DataError(f"{source} is prepared already. Use it as it is: env.data={source}")
    if source:
        _files(source, catalogue)
        build_once(out, partial(_prepare_from, source, catalogue))
        return True
    require_tagger()
    files = [download(remote, home() / "downloads") for remote in remotes]
    build_once(out, partial(_prepare_from, home() / "downloads", catalogue or "small"))
    for file in files:
        file.unlink()
    return True


def _files(data: Path, catalogue: CatalogueName | None) -> list[Path]:
    if not data.exists():
        raise DataError(f"The WebShop data folder {data} does not exist. {GET_DATA}")
    source = Source.find(data, catalogue)
    files = source.files if source else archives_at(data)
    if not files:
        cause = "holds no WebShop catalogue" if data.is_dir() else "is not a folder or an archive"
        raise DataError(f"{data} {cause}. {GET_DATA}")
    return files


def _prepare_from(data: Path, catalogue: CatalogueName | None, out: Path) -> None:
    if source := Source.find(data, catalogue):
        return prepare(source, out)
    with TemporaryDirectory(dir=out) as unpacked:
        for archive in archives_at(data):
            unpack(archive, Path(unpacked), is_source_file)
        catalogues = sorted(Path(unpacked).rglob("items_shuffle*"), key=lambda path: len(path.parts))
        if not (catalogues and (source := Source.find(catalogues[0].parent, catalogue))):
            raise DataError(f"{data} holds no WebShop catalogue. {GET_DATA}")
        return prepare(source, out)
