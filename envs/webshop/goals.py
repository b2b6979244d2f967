"""Shopping goals. They are never listed in full: the full catalogue has millions.

A *brief* is one instruction for one product. A human brief is one goal. A synthetic brief is a goal for each
combination of its product's options, numbered as `itertools.product` would.
"""

import math
import random
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from envs.webshop.columns import Rows, mapped, write_rows
from envs.webshop.source import Product
from t2spo_ray.config import GoalKind

SEED = 233
"""Upstream's seed for its shuffle. Here it also draws the prices, which upstream leaves unseeded."""
NO_LIMIT = 1_000_000
_LIMITS = range(10, 1000, 10)


@dataclass(frozen=True)
class Goal:
    product: int
    """The place in the catalogue of the product that it describes."""
    instruction: str
    attributes: list[str]
    options: dict[str, str] | list[str]
    """By name in a synthetic goal; bare values in a human one."""
    price_limit: float


class Brief(NamedTuple):
    product: int
    instruction: str
    attributes: list[str]
    options: dict[str, list[str]] | list[str]

    @property
    def goals(self) -> int:
        return math.prod(map(len, self.options.values())) if isinstance(self.options, dict) else 1


class Draw(NamedTuple):
    """All that a seed decides."""

    prices: NDArray[np.float64]
    """Of each product: what the reward takes it to cost."""
    limits: NDArray[np.int32]
    """Of each brief."""
    order: NDArray[np.int64]
    """The goals' numbers, shuffled."""


def briefs(kind: GoalKind, products: Iterable[Product], table: Mapping[str, Any]) -> Iterator[Brief]:
    for number, product in enumerate(products):
        if kind == "human":
            for entry in table.get(product.asin, ()):
                if attributes := entry["instruction_attributes"]:
                    yield Brief(number, entry["instruction"].strip("."), attributes, entry["instruction_options"])
        elif (entry := table.get(product.asin, {})).get("instruction") is not None:
            options = dict(sorted(product.options.items()))
            yield Brief(number, entry["instruction"], entry["instruction_attributes"], options)


def write_goals(kind: GoalKind, briefs: Iterable[Brief], folder: Path) -> None:
    write_rows(folder / kind, briefs)
    written = (Brief(*row) for row in Rows(folder / kind))
    products, sizes = np.fromiter(((brief.product, brief.goals) for brief in written), (np.int64, 2)).T
    np.save(folder / f"{kind}.products.npy", products)
    np.save(folder / f"{kind}.firsts.npy", np.cumsum([0, *sizes]))
    for name, values in Goals(kind, folder).make_draw(SEED)._asdict().items():
        np.save(folder / f"{kind}.{name}.npy", values)


class Goals:
    def __init__(self, kind: GoalKind, folder: Path) -> None:
        self._stem = folder / kind
        self._briefs = Rows(folder / kind)
        self._products = self._column("products")
        self._firsts = self._column("firsts")
        self._ranges = mapped(folder / "ranges.npy")
        self._draws: dict[int, Draw] = {}

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def goal(self, index: int, seed: int = SEED) -> Goal:
        draw = self.draw(seed)
        place = int(np.searchsorted(self._firsts, draw.order[index], side="right")) - 1
        brief = Brief(*self._briefs[place])
        limit = float(draw.limits[place])
        price = "" if limit == NO_LIMIT else f", and price lower than {limit:.2f} dollars"
        if isinstance(brief.options, list):
            return Goal(brief.product, brief.instruction + price, brief.attributes, brief.options, limit)
        digits = np.unravel_index(draw.order[index] - self._firsts[place], [*map(len, brief.options.values())])
        options = {name: values[digit] for (name, values), digit in zip(brief.options.items(), digits, strict=True)}
        wishes = " with " + ", and ".join(f"{name}: {value}" for name, value in options.items()) if options else ""
        return Goal(brief.product, brief.instruction + wishes + price, brief.attributes, options, limit)

    def worded_as(self, indices: Iterable[int]) -> list[int]:
        """The indices in the fixed shuffle of all goals that have the text of one of these."""
        indices = [*indices]
        order = self.draw().order
        texts = {self.goal(index).instruction for index in indices}
        places = np.searchsorted(self._firsts, order[indices], side="right") - 1
        wanted = {Brief(*self._briefs[place]).instruction for place in places.tolist()}
        # Only a brief with the same instruction can give the same text, which spares wording millions of goals.
        is_alike = np.repeat([Brief(*row).instruction in wanted for row in self._briefs], np.diff(self._firsts))
        return [index for index in np.flatnonzero(is_alike[order]).tolist() if self.goal(index).instruction in texts]

    def draw(self, seed: int = SEED) -> Draw:
        if seed not in self._draws:
            self._draws[seed] = Draw(*map(self._column, Draw._fields)) if seed == SEED else self.make_draw(seed)
        return self._draws[seed]

    def make_draw(self, seed: int) -> Draw:
        """The prices, limits and order for a seed. The calls on the generator are upstream's, in its order."""
        rng = random.Random(seed)
        prices = [low if math.isnan(high) else rng.uniform(low, high) for low, high in self._ranges.tolist()]
        limits = array("i")
        for product in self._products.tolist():
            above = _LIMITS[int(prices[product] // 10) :][:4]
            limits.append(max(rng.sample(above, 2)) if len(above) >= 2 else NO_LIMIT)
        order = array("q", range(len(self)))
        random.Random(seed).shuffle(order)
        return Draw(np.array(prices), np.array(limits), np.array(order))

    def _column(self, name: str) -> NDArray[Any]:
        return mapped(Path(f"{self._stem}.{name}.npy"))
