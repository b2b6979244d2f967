"""Numbers, texts and images in the form that the page's data has them."""

import base64
import gzip
import io
import json
import math
from typing import Any

from t2spo_ray.pictures import Picture

Json = dict[str, Any]
PIXELS_PER_BYTE = 12
"""About what JPEG achieves."""


def to_json(data: Json) -> str:
    """Compact JSON."""
    return json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def packed(data: Json) -> str:
    """The data as gzipped JSON in base64, in which no text can end the element that holds it."""
    return base64.b64encode(gzip.compress(to_json(data).encode(errors="replace"), 6, mtime=0)).decode()


def rounded(number: float | None) -> float | None:
    """A number to six significant digits, or None unless it is finite."""
    return float(f"{number:.6g}") if number is not None and math.isfinite(number) else None


def shortened(text: str, limit: int | None) -> str:
    """The text, or past `limit` characters its start and its end, with a count of what was left out between."""
    if limit is None or len(text) <= limit:
        return text
    kept = limit // 2
    return f"{text[:kept]}\n[… {len(text) - 2 * kept:,} characters left out of this report …]\n{text[-kept:]}"


def image_url(picture: Picture, limit: int | None) -> str:
    """The picture as a `data:` URL. If its file is over `limit` bytes, it is scaled down to a JPEG of about that."""
    if limit is None or len(picture.data) <= limit:
        return picture.url()
    image = picture.image()
    side = math.isqrt(PIXELS_PER_BYTE * limit)
    image.thumbnail((side, side))
    image.save(content := io.BytesIO(), "JPEG")
    return Picture.stored(content.getvalue()).url()
