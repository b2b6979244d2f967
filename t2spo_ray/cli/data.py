"""`t2spo data`. Each function returns what to tell the user."""

import shlex
from pathlib import Path

from envs.alfworld import data as games
from envs.webshop import data as shop
from t2spo_ray.config import CatalogueName
from t2spo_ray.errors import DataError


def alfworld(source: Path | None, to: Path | None, mirror: str | None) -> str:
    """Install ALFWorld's games."""
    out = to or games.default_folder()
    made = games.install(out, source, games.OFFICIAL.at(mirror))
    count = sum(1 for _ in games.splits_folder(out).glob(games.GAMES))
    return _report(f"{count:,} games", out, source, made=made)


def webshop(source: Path | None, to: Path | None, mirror: str | None, catalogue: CatalogueName | None) -> str:
    """Install WebShop's catalogue."""
    out = to or shop.default_folder(catalogue)
    made = shop.install(out, source, catalogue, [remote.at(mirror) for remote in shop.OFFICIAL[catalogue or "small"]])
    opened = shop.open_catalogue(out)
    goals = " and ".join(f"{len(goals):,} {kind}" for kind, goals in opened.goals.items())
    return _report(f"{len(opened):,} products with {goals} goals", out, source, made=made)


def _report(content: str, out: Path, source: Path | None, *, made: bool) -> str:
    if source and not made and source != out:
        raise DataError(f"{out} already holds {content}, so {source} was not taken. Choose a new folder with --to.")
    return f"{'Prepared' if made else 'Found'} {content}: {shlex.quote(f'env.data={out}')}"
