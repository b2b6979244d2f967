"""Tokenizes a text line by line, since an agent's prompts repeat most of their lines."""

import re
from itertools import chain
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

LINE_START = re.compile(r"(?<=\n)(?=[A-Za-z])")
ACROSS_LINES = re.compile(r"[\nĊ][A-Za-z]")
"""A token that goes on from one line into the next. Byte-level vocabularies spell a line break as Ċ."""
BEFORE, AFTER = "x\n", "x"
"""Stand-ins for a line's neighbours. A tokenizer may treat the start and the end of a text in its own way."""
PROBE = "Ab.\n\nCd \nef\n 1\ngh\n\n\nij\n"
KEPT_TOKENS = 1 << 20


class LineEncoder:
    """Gives the ids of `tokenizer.encode(text, add_special_tokens=False)`, and remembers those of each line."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._known: dict[str, list[int]] = {}
        self._size = 0
        self._skipped = len(tokenizer.encode(BEFORE + AFTER, add_special_tokens=False)) - 1
        self._splits = not any(map(ACROSS_LINES.search, tokenizer.get_vocab()))
        # An added token that takes in a line break, as Phi-3's do, can change how the next line begins.
        added = tokenizer.added_tokens_decoder.values()
        probe = PROBE + "".join(f"a{each}b{each}\nc" for each in added if each.rstrip or "\n" in each.content)
        self._splits &= self(probe) == tokenizer.encode(probe, add_special_tokens=False)

    def __call__(self, text: str) -> list[int]:
        first, *rest = LINE_START.split(text) if self._splits else [text]
        if not rest:
            return [*self._encoded([text])[0]]
        head, *middle, tail = self._encoded(
            [first + AFTER, *(BEFORE + line + AFTER for line in rest[:-1]), BEFORE + rest[-1]]
        )
        return [*head[:-1], *chain.from_iterable(ids[self._skipped : -1] for ids in middle), *tail[self._skipped :]]

    def _encoded(self, texts: list[str]) -> list[list[int]]:
        if self._size > KEPT_TOKENS:
            self._known.clear()
            self._size = 0
        if new := [*{text for text in texts if text not in self._known}]:
            found = self._tokenizer(new, add_special_tokens=False)["input_ids"]
            self._known.update(zip(new, found, strict=True))
            self._size += sum(map(len, found))
        return [self._known[text] for text in texts]
