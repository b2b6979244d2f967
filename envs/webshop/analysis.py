"""From text to search terms, as Lucene 8's English analyzer does it: words, no possessives or stop words, stems.

Words follow Unicode's rules (UAX #29). `characters.json` fixes each character's class at the versions that Lucene 8
used, Unicode 9.0 and Emoji 11.0, so that rankings do not move with Python's own tables. A text is translated to one
class letter for each character, and the rules are patterns over those letters:

    A letter   a letter that is also an emoji   H Hebrew letter   N digit   n ASCII digit   K katakana   U underscore
    L joins letters   C joins digits   P joins either   Q single quote   D double quote
    X mark or format   Z zero-width joiner   V emoji selector   v text selector   k keycap   # number sign or asterisk
    I ideograph or hiragana   S letter of a script without spaces, such as Thai   s mark of such a script
    E emoji   B emoji that takes a skin tone   T skin tone   R half of a flag
"""

import json
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path

from nltk.stem.porter import PorterStemmer

_stem = PorterStemmer(PorterStemmer.MARTIN_EXTENSIONS).stem
"""Porter's algorithm as his own reference code has it, which Lucene follows."""

STOP_WORDS = frozenset(
    "a an and are as at be but by for if in into is it no not of on or such that the their then there these they "  # noqa: SIM905
    "this to was will with".split()
)
MAX_WORD = 255
"""Lucene splits a longer word."""

_POSSESSIVES = ("'s", "\u2019s", "\uff07s")
_MARKS = "[XZVvks]*+"
_PLAIN_MARKS = "[XZks]*"
_LETTER, _DIGIT, _UNDER = (f"[{classes}]{_MARKS}" for classes in ("AaH", "Nn", "U"))
_HEBREW = f"H{_MARKS}(?:D{_MARKS}H{_MARKS}|Q{_MARKS})"
_RUN = f"(?:(?:K{_MARKS})+|(?:{_HEBREW}|{_DIGIT}(?:[CPQ]{_MARKS}{_DIGIT})*|{_LETTER}(?:[LPQ]{_MARKS}{_LETTER})*)+)"
_PICTURE = f"(?:(?:Z*B{_PLAIN_MARKS})?T{_PLAIN_MARKS}|Z*[EBa]{_PLAIN_MARKS}V?)"
_RULES = [
    re.compile(f"(?:{_UNDER})*+{_RUN}(?:(?:{_UNDER})++{_RUN})*(?:{_UNDER})*"),
    re.compile(
        f"{_PICTURE}(?:(?:(?<=Z)|Z){_PICTURE})*"
        f"|[n#]{_PLAIN_MARKS}V?k{_PLAIN_MARKS}|R{_MARKS}R{_MARKS}|I{_MARKS}|(?:[Ss]{_MARKS})+"
    ),
]


def analyse(text: str) -> list[str]:
    return [term for piece in text.lower().split(" ") for term in _terms(piece)]


@lru_cache(maxsize=1 << 16)
def _terms(piece: str) -> tuple[str, ...]:
    words = (word[:-2] if word.endswith(_POSSESSIVES) else word for word in _words(piece))
    return tuple(_stem(word, to_lowercase=False) for word in words if word not in STOP_WORDS)


def _words(text: str) -> Iterator[str]:
    """At each place the longest match wins. A character that starts none is dropped."""
    classes = text.translate(_classes())
    start = 0
    while start < len(text):
        matches = (rule.match(classes, start, start + MAX_WORD) for rule in _RULES)
        end = max((match.end() for match in matches if match), default=start)
        if end > start:
            yield text[start:end]
        start = max(end, start + 1)


@cache
def _classes() -> bytearray:
    table = bytearray(b" " * 0x110000)
    for letter, spans in json.loads(Path(__file__).with_name("characters.json").read_bytes()).items():
        for span in spans.split():
            first, _, last = span.partition("-")
            low = int(first, 16)
            high = int(last or first, 16) + 1
            table[low:high] = letter.encode() * (high - low)
    return table
