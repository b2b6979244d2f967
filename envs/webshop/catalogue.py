"""A prepared shop: products, search, goals and scores. It is read-only, and all episodes of a process share one."""

import json
import random
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import get_args

import numpy as np

from envs.webshop.columns import Rows, mapped
from envs.webshop.goals import Goal, Goals
from envs.webshop.index import Index
from envs.webshop.reward import fulfilment, kinship
from envs.webshop.source import Product
from t2spo_ray.config import GoalKind
from t2spo_ray.errors import DataError

FORMAT = 1
SUMMARY = "webshop.json"
MAX_RESULTS = 50


class Catalogue:
    def __init__(self, folder: Path) -> None:
        try:
            self.summary = json.loads((folder / SUMMARY).read_bytes())
            if self.summary["format"] != FORMAT:
                raise DataError(f"{folder} has format {self.summary['format']}, and this release reads {FORMAT}.")
            self._products = Rows(folder / "products")
            self._nouns = Rows(folder / "nouns")
            self._shelves = {field: mapped(folder / f"{field}.npy") for field in ("category", "query")}
            self.index = Index(folder, mapped(folder / "asin_ranks.npy"))
            self.goals = {kind: Goals(kind, folder) for kind in get_args(GoalKind)}
            for goals in self.goals.values():
                goals.draw()
        except (OSError, ValueError, KeyError, EOFError) as error:
            raise DataError(
                f"The prepared shop in {folder} is damaged ({error}). Delete that folder, and prepare it again."
            ) from error
        self.product = lru_cache(maxsize=2048)(self._read_product)
        self._ranked = lru_cache(maxsize=1024)(self._rank)

    def __len__(self) -> int:
        return len(self._products)

    def search(self, query: str, rng: random.Random) -> Sequence[int] | None:
        """The products found, or None for a query that crashes upstream."""
        match query.split(" "):
            case ["<a>", *_] | ["<c>"]:
                return None
            case ["<r>", *_]:
                return rng.sample(range(len(self)), MAX_RESULTS) if len(self) >= MAX_RESULTS else None
            case ["<c>", category, *_]:
                return self._shelf("category", category.strip())
            case ["<q>", *words]:
                return self._shelf("query", " ".join(words).strip())
        return self._ranked(query)

    def score(self, goal: Goal, bought: int, options: list[str], price: float) -> float:
        wanted = self.product(goal.product)
        product = self.product(bought)
        share = fulfilment(goal, product, options, price)
        return share * kinship(wanted, product, self._nouns[goal.product], self._nouns[bought])

    def _read_product(self, number: int) -> Product:
        return Product(*self._products[number])

    def _rank(self, query: str) -> tuple[int, ...] | None:
        found = self.index.search(query, MAX_RESULTS)
        return None if found is None else tuple(found[0].tolist())

    def _shelf(self, field: str, name: str) -> Sequence[int]:
        names = self.summary[field]
        return np.flatnonzero(self._shelves[field] == names.index(name)).data if name in names else ()
