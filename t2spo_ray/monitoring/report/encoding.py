"""Numbers and texts in the form that the page's data has them."""

import json
import math
from collections.abc import Iterable
from typing import Any

Json = dict[str, Any]
QUOTE_CHARS = 60


def to_json(data: Json) -> str:
    """Compact JSON with no `<` in it, so that no text can end the script element that holds it."""
    return json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def rounded(numbers: Iterable[float]) -> list[float | None]:
    """The numbers to six significant digits, with None for those that are not finite."""
    return [float(f"{number:.6g}") if math.isfinite(number) else None for number in numbers]


def shortened(text: str, limit: int | None) -> str:
    """The text, or past `limit` characters its start and its end, with a count of what was left out between."""
    if limit is None or len(text) <= limit:
        return text
    kept = limit // 2
    return f"{text[:kept]}\n[… {len(text) - 2 * kept:,} characters left out of this report …]\n{text[-kept:]}"


def in_words(number: float, *, sign: bool = False) -> str:
    """A number to three significant digits, with no exponent unless it is tiny."""
    return f"{float(f'{number + 0.0:.3g}'):{'+' if sign else ''}.10g}"


def quoted(action: str) -> str:
    """An action on one line and in quotes, cut if it is long."""
    line = " ".join(action.split())
    return f"“{line[:QUOTE_CHARS]}{'…' * (len(line) > QUOTE_CHARS)}”" if line else "an empty reply"
