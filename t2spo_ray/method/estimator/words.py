"""Features from a state's words, in any language. They need no model, and mean the same from one task to the next."""

import re
import zlib
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from t2spo_ray.method.estimator.features import COUNTERS, State
from t2spo_ray.types import Floats

Words = frozenset[str]

BAG_WIDTH = 256
COUNTS = slice(0, 9)
BAG = slice(COUNTS.stop, COUNTS.stop + BAG_WIDTH)
HIDDEN = slice(BAG.stop, -COUNTERS)
"""Where a model's hidden states go in a row."""

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
"""Thai, Lao, Burmese, Khmer, Japanese and Chinese have no spaces, so each of their characters counts as a word."""
WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")
NO_ACTION = -1


class WordFeatures:
    """Counts of how much of the task a state shows, offers and has done, and a hashed bag of its words."""

    def rows(self, states: Sequence[State]) -> Floats:
        """For each state: the counts, the bag and the counters."""
        return np.array([_row(state) for state in states], np.float32)


def _row(state: State) -> Floats:
    task = _words(state.goal)
    shown = _words(state.observation.replace(state.goal, ""))  # some environments repeat the task
    taken = [*map(_words, state.taken)]
    done: Words = frozenset().union(*{*taken})
    last = taken[-1] if taken else frozenset()
    in_last, in_last_but_one, *_ = [len(task & words) for words in taken[:-3:-1]] + [NO_ACTION, NO_ACTION]
    counts = [
        len(task),
        len(task & shown),
        *_offered(task, state.commands),
        len(task - done),
        in_last,
        in_last_but_one,
        _verbs(task, state.taken),
    ]
    fields = {"task": task, "shown": shown, "last": last, "done": done}
    bag = sum(_hashed(field, words, task) for field, words in fields.items())
    return np.concatenate([counts, bag, [state.step, state.round]])


@lru_cache(maxsize=1 << 12)
def _offered(task: Words, commands: tuple[str, ...]) -> tuple[int, int, int]:
    """The most of the task's words in one command, their number in all commands, and the verbs that go with them."""
    shared = [task & _words(command) for command in commands]
    return max(map(len, shared), default=0), len(frozenset().union(*shared)), _verbs(task, commands)


def _verbs(task: Words, commands: tuple[str, ...]) -> int:
    """The number of distinct first words, among the commands that share a word with the task."""
    return len({_verb(command) for command in {*commands} if not task.isdisjoint(_words(command))})


@lru_cache(maxsize=1 << 12)
def _verb(command: str) -> str:
    return str(WORD.findall(command.casefold())[0])


@lru_cache(maxsize=1 << 12)
def _hashed(field: str, words: Words, task: Words) -> Floats:
    """Each word adds 1 or -1 to a column. It gets another column if the task has it, since it then means more."""
    # Not `hash`, which differs from one process to the next.
    codes = np.array([zlib.crc32(f"{field} {word} {word in task}".encode()) for word in words], np.int64)
    signs = np.where(codes // BAG_WIDTH % 2, 1, -1)
    return np.bincount(codes % BAG_WIDTH, signs, BAG_WIDTH).astype(float)


@lru_cache(maxsize=1 << 12)
def _words(text: str) -> Words:
    return frozenset(WORD.findall(text.casefold()))
