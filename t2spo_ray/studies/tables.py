"""Markdown tables, which also read well in a terminal."""

import re
from collections.abc import Iterable, Sequence

from tabulate import tabulate


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table of the rows."""
    cells = [[_cell(value) for value in row] for row in (header, *rows)]
    return tabulate(cells, headers="firstrow", tablefmt="github", disable_numparse=True)


def _cell(value: object) -> str:
    """The value as text that cannot end a cell, or open a tag or a link."""
    return re.sub(r"[\\|<`*]|(?<=\])\(", r"\\\g<0>", re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", str(value)))
