"""Upstream's files: finding them in a folder, and reading them without holding the catalogue in memory."""

import bz2
import gzip
import json
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from envs.data.archives import DAMAGE
from t2spo_ray.config import CatalogueName
from t2spo_ray.errors import DataError

CHUNK = 1 << 20
MAX_PRODUCT_CHARS = 1 << 24
NO_PRICE = 100.0

_OPENERS: dict[str, Any] = {".json": open, ".json.xz": lzma.open, ".json.gz": gzip.open, ".json.bz2": bz2.open}
ENDINGS: dict[CatalogueName, str] = {"small": "_1000", "full": ""}
_GAP = re.compile(r"[\s,]*")


class Product(NamedTuple):
    asin: str
    title: str
    description: str
    bullets: list[str]
    prices: list[float]
    """One price, or the two ends of a range."""
    options: dict[str, list[str]]
    attributes: list[str]
    category: str
    query: str
    """The search on Amazon that found it."""
    path: str
    """Its place in Amazon's tree of categories."""

    @property
    def price_tag(self) -> str:
        return " to ".join(f"${price}" for price in self.prices)

    @property
    def document(self) -> str:
        """The product's text, as search sees it."""
        options = ", and ".join(f"{name}: {', '.join(values)}" for name, values in self.options.items())
        return " ".join([self.title, self.description, *self.bullets[:1], options])


@dataclass(frozen=True)
class Source:
    catalogue: CatalogueName
    products: Path
    attributes: Path
    human: Path | None
    nouns: Path | None

    @classmethod
    def find(cls, folder: Path, catalogue: CatalogueName | None) -> "Source | None":
        """The files in a folder, or in the one that a WebShop clone keeps them in. None if there is no catalogue."""
        folder = folder / "data" if not any(folder.glob("items_shuffle*")) and (folder / "data").is_dir() else folder
        found = {name: path for name, end in ENDINGS.items() if (path := _file(folder, f"items_shuffle{end}"))}
        if not found:
            return None
        if catalogue is None and len(found) > 1:
            raise DataError(
                f"{folder} holds both catalogues. Set env.webshop.catalogue (or --catalogue) to small or full."
            )
        catalogue = catalogue or next(iter(found))
        names = [f"{stem}{ENDINGS[catalogue]}" for stem in ("items_shuffle", "items_ins_v2")]
        products, attributes = (_file(folder, name) for name in names)
        if not (products and attributes):
            raise DataError(f"{folder} lacks {names[bool(products)]}.json, which the {catalogue} catalogue needs.")
        return cls(catalogue, products, attributes, _file(folder, "items_human_ins"), _file(folder, "title_nouns"))

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.products, self.attributes, self.human, self.nouns) if path]


def is_source_file(name: str) -> bool:
    return name.startswith(("items_", "title_nouns")) and name.endswith(tuple(_OPENERS))


def read_table(path: Path | None) -> dict[str, Any]:
    """The content of a file that maps ASINs to values."""
    if path is None:
        return {}
    with _reading(path) as file:
        table = json.load(file)
        if not isinstance(table, dict):
            raise ValueError("it must map ASINs to values")
    return table


def read_products(path: Path, attributes: dict[str, Any]) -> Iterator[Product]:
    """A file's products, less those that upstream drops: a repeated ASIN, `nan`, or one of over ten characters."""
    seen = {"nan"}
    for number, item in enumerate(read_items(path), 1):
        try:
            asin = item["asin"]
            if asin in seen or len(asin) > 10:
                continue
            product = _product(item, attributes.get(asin, {}).get("attributes", ["DUMMY_ATTR"]))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise DataError(f"Product {number} in {path} is not in WebShop's format: {error!r}.") from error
        seen.add(asin)
        yield product


def _product(item: dict[str, Any], attributes: list[str]) -> Product:
    bullets = item["small_description"]
    tag = item.get("pricing") or f"${NO_PRICE}"
    product = Product(
        asin=item["asin"],
        title=item["name"],
        description=item["full_description"],
        bullets=bullets if isinstance(bullets, list) else [bullets],
        prices=[float(re.sub(r"[^\d.]", "", price)) for price in tag.split("$")[1:3]],
        options={
            name.lower(): [option["value"].strip().replace("/", " | ").lower() for option in options]
            for name, options in (item["customization_options"] or {}).items()
            if options is not None
        },
        attributes=attributes,
        category=item["category"],
        query=item["query"].lower().strip(),
        path=item["product_category"],
    )
    texts = [product.asin, product.title, product.description, product.category, product.path, *product.bullets]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("one of its texts is not a string")
    if not product.prices:
        raise ValueError(f"its pricing, {tag!r}, has no $")
    return product


def read_items(path: Path) -> Iterator[Any]:
    """The objects of a JSON list, one at a time. Like upstream's `json.load`, and unlike ijson, this takes NaN."""
    decode = json.JSONDecoder().raw_decode
    with _reading(path) as file:
        text = file.read(CHUNK).lstrip()
        at = 1
        if not text.startswith("["):
            raise ValueError(f"it must be a list of products, and starts with {text[:20]!r}")
        while True:
            at = _GAP.match(text, at).end()  # type: ignore[union-attr]
            if text.startswith("]", at):
                file.read(CHUNK)  # a packed file's checksum is tested at its end
                return
            try:
                item, at = decode(text, at)
            except json.JSONDecodeError as error:
                if len(text) - at > MAX_PRODUCT_CHARS or not (more := file.read(CHUNK)):
                    raise ValueError(f"{error.msg}, near {text[max(0, error.pos - 30) : error.pos + 30]!r}") from error
                text = text[at:] + more
                at = 0
            else:
                yield item


@contextmanager
def _reading(path: Path) -> Iterator[IO[str]]:
    try:
        with _OPENERS[path.name[path.name.index(".") :]](path, "rt", encoding="utf-8-sig") as file:
            yield file
    except (ValueError, OSError, *DAMAGE) as error:
        raise DataError(f"Cannot read {path}: it is damaged, cut short or not JSON ({error}). Get it again.") from error


def _file(folder: Path, stem: str) -> Path | None:
    return next((path for suffix in _OPENERS if (path := folder / f"{stem}{suffix}").is_file()), None)
