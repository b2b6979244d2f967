"""The images in the rows of a user's data: a column of paths, a dataset's image column, or parts of messages."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from envs.conversations import IMAGE_PARTS, image_source
from envs.rows import Row
from t2spo_ray.pictures import MAX_BYTES, Picture, file_bytes, key_of, opened, reading_image

COLUMN = "images"
MARK = "<image>"
"""Where verl's and LLaVA's data have an image in a prompt's text."""

Load = Callable[[Any], object]


class RowImages:
    """Takes the images out of rows, and puts them back. Rows with the same pictures are then equal, under any names."""

    def __init__(self) -> None:
        self._sources: dict[str, Path | bytes] = {}

    def taken(self, row: Row, folder: Path, *, read: bool = True) -> Row:
        """The row with keys for its images. A dataset's image columns become `images`. Paths start at `folder`.

        Without `read`, no file is opened, and its key is its path.
        """

        def keep(given: Any) -> str:
            source = image_source(given) if isinstance(given, dict) else given
            if isinstance(source, str) and not source.startswith("data:") and "://" not in source:
                source = (folder / Path(source).expanduser()).absolute()
            if isinstance(source, Path) and not read:
                self._sources[str(source)] = source
                return str(source)
            data = _unnoted_bytes(source) if isinstance(source, Path) else file_bytes(source)
            opened(data)
            key = key_of(data)
            self._sources[key] = source if isinstance(source, Path) else data
            return key

        columns = [name for name, cell in row.items() if name == COLUMN or _is_of_dataset(cell)]
        if columns:
            images = [each for name in columns for each in _listed(row[name])]
            row = {name: cell for name, cell in row.items() if name not in columns} | {COLUMN: images}
        return _converted(row, keep)

    def given(self, row: Row) -> Row:
        """A `taken` row as users' code gets it: a file is its absolute path, and any other image is a PIL image."""

        def load(key: str) -> object:
            source = self._sources[key]
            return str(source) if isinstance(source, Path) else opened(source)

        return _converted(row, load) if self._sources else row


def unread(key: str) -> Picture:
    """A stand-in for an image of a `taken` row, which equals the picture without reading its file."""
    return Picture(key, b"")


def with_images(messages: Sequence[Any], images: Sequence[Any], load: Load = Picture.of) -> list[Any]:
    """Stored messages with the images that they name loaded, and with the other `images` in their places.

    Those are the parts that name no image, as in TRL, and each `<image>` in a user's text, as in verl. With neither,
    the images begin the first of the user's messages.
    """
    found = [dict(each) if isinstance(each, dict) else each for each in messages]
    asking = [each for each in found if images and isinstance(each, dict) and each.get("role") == "user"]
    for message in asking:
        if isinstance(message.get("content"), str):
            first, *rest = ({"type": "text", "text": text} for text in message["content"].split(MARK))
            message["content"] = [first, *(part for text in rest for part in ({"type": "image"}, text))]
    places = sum(not image_source(part) for message in found for part in _image_parts(message))
    if asking and not places:
        asking[0]["content"] = [{"type": "image"}] * len(images) + (asking[0].get("content") or [])
    elif places != len(images):
        raise ValueError(f"its messages have places for {places} images, and {len(images)} are given")
    left = iter(images)
    return [_with_parts(message, lambda part: load(image_source(part) or next(left))) for message in found]


def _unnoted_bytes(path: Path) -> bytes:
    """An image's file. A run hashes each file that is opened by name, and the rows' hash covers this one already."""
    with reading_image(), os.fdopen(os.open(path, os.O_RDONLY), "rb") as file:
        return file.read(MAX_BYTES + 1)


def _converted(row: Row, convert: Load) -> Row:
    """A copy of the row, with each image that it names converted."""

    def of_part(part: dict[str, Any]) -> object:
        return image_source(part) and convert(image_source(part))

    chats = [name for name in ("prompt", "messages") if isinstance(row.get(name), list)]
    row = row | {name: [_with_parts(message, of_part) for message in row[name]] for name in chats}
    return row | {COLUMN: [*map(convert, row[COLUMN])]} if COLUMN in row else row


def _with_parts(message: Any, image_of: Load) -> Any:
    """The message, with what `image_of` gives for each part that is an image."""
    if not (images := _image_parts(message)):
        return message
    parts = [{"type": "image", "image": image_of(part)} if part in images else part for part in message["content"]]
    return message | {"content": parts}


def _image_parts(message: Any) -> list[dict[str, Any]]:
    content = message.get("content") if isinstance(message, dict) else None
    parts = content if isinstance(content, list) else ()
    return [part for part in parts if isinstance(part, dict) and part.get("type") in IMAGE_PARTS]


def _is_of_dataset(cell: Any) -> bool:
    """Whether a cell has images as the `datasets` library stores them."""
    first = cell[0] if isinstance(cell, list) and cell else cell
    return isinstance(first, dict) and isinstance(first.get("bytes"), bytes) and first.keys() <= {"bytes", "path"}


def _listed(cell: Any) -> list[Any]:
    """The images in a cell. In a CSV file, several are a JSON list."""
    if isinstance(cell, str):
        cell = json.loads(cell) if cell.lstrip().startswith("[") else cell.strip()
    return cell if isinstance(cell, list) else [cell] * bool(cell)
