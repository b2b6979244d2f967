"""Turns upstream's files into the folder that `Catalogue` maps. Products are streamed, never held together."""

import json
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from envs.webshop.catalogue import FORMAT, SUMMARY
from envs.webshop.columns import Rows, write_rows
from envs.webshop.goals import briefs, write_goals
from envs.webshop.index import build_index
from envs.webshop.nouns import require_tagger, write_nouns
from envs.webshop.source import Product, Source, read_products, read_table
from t2spo_ray.config import GoalKind
from t2spo_ray.errors import DataError


def prepare(source: Source, folder: Path) -> None:
    if source.nouns is None:
        require_tagger()
    attributes = read_table(source.attributes)
    write_rows(folder / "products", read_products(source.products, attributes))
    products = len(Rows(folder / "products"))
    if not products:
        raise DataError(f"{source.products} holds no products.")
    shelves = _write_columns(folder)
    _write_goals("synthetic", source.attributes, attributes, folder)
    attributes.clear()
    _write_goals("human", source.human, read_table(source.human), folder)
    nouns = write_nouns(source.nouns, folder)
    build_index((product.document for product in _products(folder)), folder)
    summary = {"format": FORMAT, "catalogue": source.catalogue, "products": products, "nouns": nouns, **shelves}
    (folder / SUMMARY).write_text(json.dumps(summary), encoding="utf-8")


def _write_columns(folder: Path) -> dict[str, list[str]]:
    """What is needed of every product at once. Returns the names that the category and query columns number."""
    names: dict[str, dict[str, int]] = {field: defaultdict(count().__next__) for field in ("category", "query")}
    numbers = {field: array("i") for field in names}
    asins = []
    ranges = array("d")
    for product in _products(folder):
        asins.append(product.asin)
        ranges.extend([*product.prices, math.nan][:2])
        for field in names:
            numbers[field].append(names[field][getattr(product, field)])
    np.save(folder / "ranges.npy", np.reshape(ranges, (-1, 2)))
    np.save(folder / "asin_ranks.npy", np.argsort(np.argsort(asins)).astype(np.int32))
    for field in names:
        np.save(folder / f"{field}.npy", numbers[field])
    return {field: list(names[field]) for field in names}


def _write_goals(kind: GoalKind, path: Path | None, table: dict[str, Any], folder: Path) -> None:
    try:
        write_goals(kind, briefs(kind, _products(folder), table), folder)
    except (KeyError, TypeError, AttributeError) as error:
        raise DataError(f"An instruction in {path} is not in WebShop's format: {error!r}.") from error


def _products(folder: Path) -> Iterator[Product]:
    return (Product(*row) for row in Rows(folder / "products"))
