"""Images, as the bytes of their files. A process holds each distinct one once, and so sends and stores it once."""

import base64
import hashlib
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from PIL import Image, ImageFile, ImageOps

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
"""Those that browsers show too. Pillow would hand some others to outside programs."""
MAX_BYTES = 32 << 20
MAX_PIXELS = 50_000_000

_KNOWN: "WeakValueDictionary[str, Picture]" = WeakValueDictionary()


class PictureError(ValueError):
    """An image is missing, broken or too large."""


@dataclass(frozen=True)
class Picture:
    """An image. Two are equal if their files are."""

    key: str
    """The hash of `data`."""
    data: bytes = field(compare=False, repr=False)

    @classmethod
    def of(cls, source: object) -> "Picture":
        """The picture in a PIL image, an array, a file's path or a file's bytes, which is checked to be whole."""
        data = file_bytes(source)
        key = key_of(data)
        if key not in _KNOWN and not isinstance(source, (Image.Image, np.ndarray)):
            cls(key, data).image()
        return _KNOWN.setdefault(key, cls(key, data))

    @classmethod
    def stored(cls, data: bytes) -> "Picture":
        """The picture with these bytes, which have been checked before."""
        key = key_of(data)
        return _KNOWN.setdefault(key, cls(key, data))

    def __reduce__(self) -> tuple[object, tuple[bytes]]:
        return _unpickled, (self.data,)

    def image(self) -> Image.Image:
        """The pixels as a viewer shows them: upright, and in RGB over white."""
        with reading_image():
            upright = ImageOps.exif_transpose(opened(self.data))
            if upright.mode == "I;16":  # Pillow would clip it to 8 bits
                upright = upright.point(lambda value: value / 257)
            if upright.has_transparency_data:
                upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
            return upright.convert("RGB")

    def url(self) -> str:
        """The picture as a `data:` URL."""
        return f"data:{opened(self.data).get_format_mimetype()};base64,{base64.b64encode(self.data).decode()}"


def _unpickled(data: bytes) -> Picture:
    """A plain function, since Ray's pickler would send a method by value, with the table of known pictures."""
    return Picture.stored(data)


def with_pictures(message: dict[str, Any], pictures: Sequence[Picture]) -> dict[str, Any]:
    """A chat message that shows these pictures before its text."""
    return message | {"parts": [*pictures, message["content"]]} if pictures else message


def pictures_in(messages: Iterable[dict[str, Any]]) -> tuple[Picture, ...]:
    """The pictures that some chat messages show, in their order."""
    return tuple(part for message in messages for part in message.get("parts", ()) if isinstance(part, Picture))


def key_of(data: bytes) -> str:
    """The `key` of the picture in a file."""
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def file_bytes(source: object) -> bytes:
    """The content of an image's file. Pixels become a PNG. No URL is fetched, and a `data:` URL is decoded."""
    with reading_image():
        if isinstance(source, (Picture, bytes)):
            return source.data if isinstance(source, Picture) else source
        if isinstance(source, str) and source.startswith("data:"):
            return base64.b64decode(source.partition(",")[2])
        if isinstance(source, str) and "://" in source:
            raise ValueError("URLs are not fetched. Save it as a file")
        if isinstance(source, (str, Path)):
            with Path(source).expanduser().open("rb") as file:
                return file.read(MAX_BYTES + 1)
        image = Image.fromarray(source) if isinstance(source, np.ndarray) else source
        if not isinstance(image, Image.Image):
            raise ValueError(f"give a PIL image, an array, a path or bytes, not {source!r:.60}")
        _require_few_pixels(image)
        image = ImageOps.exif_transpose(image)
        content = io.BytesIO()
        fits_png = image.mode in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
        (image if fits_png else image.convert("RGB")).save(content, "PNG", compress_level=1)
        return content.getvalue()


def opened(data: bytes) -> ImageFile.ImageFile:
    """The image in a file, of which only the header has been read."""
    with reading_image():
        if len(data) > MAX_BYTES:
            raise ValueError(f"its file has over {MAX_BYTES >> 20} MiB. Scale it down")
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        _require_few_pixels(image)
        return image


def _require_few_pixels(image: Image.Image) -> None:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ValueError(f"it has {image.width} by {image.height} pixels, and may have 1 to {MAX_PIXELS:,} in all")


@contextmanager
def reading_image() -> Iterator[None]:
    """A context in which an error of a file's or of Pillow's becomes a `PictureError`."""
    try:
        yield
    except PictureError:
        raise
    except Image.UnidentifiedImageError:
        raise PictureError(f"an image is broken, or is none of {', '.join(FORMATS)}") from None
    except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        raise PictureError(f"an image cannot be read: {error}") from None
