"""Recognises the domains and grammars that the native engine implements.

Every game file carries its own rules and wording. The native engine interprets neither: it knows them
by digest, so that an edited copy is refused rather than played wrongly.
"""

import hashlib
import re
from dataclasses import dataclass
from functools import lru_cache

from envs.alfworld.pddl import Unsupported, normalize


@dataclass(frozen=True)
class Dialect:
    """Where ALFWorld's releases differ. The defaults are those of alfworld 0.4."""

    legacy: bool = False
    """The wording is `put X in/on Y` and `You arrive at loc 12.`"""
    has_help: bool = True
    sinks: tuple[str, ...] = ("sinkbasintype",)
    """The receptacle types that clean."""


_BOTH_SINKS = ("sinkbasintype", "sinktype")

# digest -> (has help, sinks)
_DOMAINS = {
    "915e118f4f32b4d8": (True, ("sinkbasintype",)),  # alfred.pddl in the 0.4.2 wheel
    "e733dcfa5154f9d5": (True, _BOTH_SINKS),  # old games after upstream's patch
    "0c42dbe9f67ce247": (False, _BOTH_SINKS),  # old games
}

# digest -> legacy wording
_GRAMMARS = {
    "9f506a0ed041c9d6": False,  # alfred.twl2 in the 0.4.2 wheel
    "0799a5c634545513": False,  # old games after upstream's patch
    "49b373425005f369": True,  # old games
}

# The characters left out are markup to upstream's grammar.
_TASK = re.compile(r'"Your task is to: ([^"\\#{}\[\]|\n]*)"')


def recognise(domain: str, grammar: str) -> tuple[Dialect, str]:
    """A game's dialect and its task sentence."""
    rules = _DOMAINS.get(domain_digest(domain))
    if rules is None:
        raise Unsupported("its PDDL domain is not one that ALFWorld has released")
    task = _TASK.search(grammar)
    legacy = _GRAMMARS.get(grammar_digest(grammar))
    if task is None or legacy is None:
        raise Unsupported("its grammar is not one that ALFWorld has released")
    has_help, sinks = rules
    if has_help and legacy:
        raise Unsupported("its domain and its grammar come from different releases")
    return Dialect(legacy, has_help, sinks), task[1]


@lru_cache(maxsize=8)
def domain_digest(domain: str) -> str:
    return _digest(normalize(domain))


def grammar_digest(grammar: str) -> str:
    return _digest(" ".join(_TASK.sub('""', grammar).split()))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
