"""The nouns of product titles, which the reward compares. spaCy finds them in a process of its own."""

import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from envs.webshop.columns import Rows, write_rows
from envs.webshop.source import Product, read_table
from t2spo_ray.errors import DataError

MODEL = "en_core_web_sm"


def require_tagger() -> None:
    if not (find_spec("spacy") and find_spec(MODEL)):
        raise DataError(
            "WebShop's reward needs the nouns of each title, and there is no title_nouns.json beside the products. "
            f"To have them made once: pip install spacy && python -m spacy download {MODEL}"
        )


def write_nouns(table: Path | None, folder: Path) -> str:
    """Write the title nouns of the products in `folder`, and return where they came from."""
    if table:
        write_rows(folder / "nouns", _from_table(table, folder))
        return table.name
    root = Path(__file__).parents[2]  # so that the child finds this package, and not the user's own `envs`
    child = subprocess.run([sys.executable, "-m", __name__, folder], cwd=root, capture_output=True, text=True)
    if child.returncode:
        raise DataError(f"spaCy could not tag the titles (exit status {child.returncode}):\n{child.stderr[-2000:]}")
    return child.stdout.splitlines()[-1]


def _from_table(path: Path, folder: Path) -> Iterator[list[str]]:
    table = read_table(path)
    for asin, *_ in Rows(folder / "products"):
        nouns = table.get(asin)
        if not isinstance(nouns, list):
            raise DataError(f"{path} has no list of nouns for {asin}. Remove the file to have spaCy make them all.")
        yield nouns


def _tag(folder: Path) -> None:
    import spacy

    tagger = spacy.load(MODEL, exclude=["parser", "ner", "lemmatizer"])
    titles = tagger.pipe(Product(*row).title for row in Rows(folder / "products"))
    write_rows(
        folder / "nouns", ([word.text.lower() for word in title if word.pos_ in ("NOUN", "PROPN")] for title in titles)
    )
    print(MODEL, tagger.meta["version"])


if __name__ == "__main__":
    _tag(Path(sys.argv[1]))
