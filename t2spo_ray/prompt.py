"""A prompt: token ids, and the images that some of them stand for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from t2spo_ray.pictures import Picture

Tokens = NDArray[np.int32]


@dataclass(frozen=True)
class ImageSpan:
    """The placeholder tokens of one image in a prompt."""

    start: int
    end: int
    image: Picture


@dataclass(frozen=True, eq=False)
class Prompt:
    """What a model reads. Two images of one size have the same placeholder ids, so equal ids are not enough.

    Whatever shares, packs or caches a prefix finds it with `shared_length`.
    """

    ids: Tokens
    images: tuple[ImageSpan, ...] = ()

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> "Prompt":
        """A range of the tokens, with the images that lie wholly inside it."""
        start, end, _ = part.indices(len(self))
        inside = [each for each in self.images if start <= each.start and each.end <= end]
        return Prompt(self.ids[part], _shifted(inside, -start))

    @classmethod
    def joined(cls, *parts: "Prompt | Tokens") -> "Prompt":
        """The parts, one after another."""
        prompts = [each if isinstance(each, Prompt) else cls(each) for each in parts]
        images: tuple[ImageSpan, ...] = ()
        start = 0
        for each in prompts:
            images += _shifted(each.images, start)
            start += len(each)
        return cls(np.concatenate([each.ids for each in prompts], dtype=np.int32), images)

    def shared_length(self, other: "Prompt") -> int:
        """The length of the common prefix: the same ids, standing for the same images. It never ends in an image."""
        length = min(len(self), len(other))
        differ = self.ids[:length] != other.ids[:length]
        length = int(differ.argmax()) if differ.any() else length
        for ours, theirs in (self.images, other.images), (other.images, self.images):
            for at, span in enumerate(ours):
                if span.start < length and (span.end > length or theirs[at : at + 1] != (span,)):
                    length = span.start
        return length

    def starts_with(self, start: "Prompt") -> bool:
        """Whether the whole of `start` is a prefix of this prompt."""
        return len(start) <= len(self) and self.shared_length(start) == len(start)

    def key(self) -> bytes:
        """Bytes that are equal for equal prompts. Sorted by them, prompts that share a prefix are neighbours."""
        pieces = []
        done = 0
        for span in self.images:
            pieces += [self.ids[done : span.start + 1].tobytes(), span.image.key.encode()]
            done = span.start + 1
        return b"".join([*pieces, self.ids[done:].tobytes()])


@dataclass(frozen=True, eq=False)
class SharedPrompt:
    """A prompt as the first `kept` tokens of an earlier one, and what it adds. A conversation takes linear space."""

    added: Prompt
    earlier: "SharedPrompt | None" = None
    kept: int = 0

    def whole(self) -> Prompt:
        """The whole prompt."""
        parts = [self.added]
        missing = self.kept
        link = self.earlier
        while link and missing:
            if link.kept < missing:
                parts.append(link.added[: missing - link.kept])
                missing = link.kept
            link = link.earlier
        return Prompt.joined(*parts[::-1]) if self.kept else self.added


@dataclass(frozen=True)
class Piece:
    """The tokens `start` to `end` of a prompt and its reply, which begin at `place` in a flattened batch."""

    prompt: Prompt
    start: int
    end: int
    place: int


NO_PROMPT = Prompt(np.zeros(0, np.int32))


def _shifted(spans: Sequence[ImageSpan], by: int) -> tuple[ImageSpan, ...]:
    return tuple(replace(span, start=span.start + by, end=span.end + by) for span in spans)
