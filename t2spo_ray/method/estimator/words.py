"""Features that count the task's words in a state. They need no model, and mean the same from one task to the next."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from t2spo_ray.method.estimator.features import State
from t2spo_ray.types import Floats

NO_DEED = -1


class WordCounts:
    """How much of the task a state shows, offers and has done."""

    def rows(self, states: Sequence[State]) -> Floats:
        """For each state, the counts of its task, observation, commands and deeds, and then the counters."""
        return np.array([_row(state) for state in states], float)


def _row(state: State) -> list[int]:
    goal = _words(state.goal)
    shown = goal & _words(state.observation.replace(state.goal, ""))  # some environments repeat the task
    return [
        len(goal),
        len(shown),
        *_offered(state.goal, state.commands),
        *_done(state.goal, state.deeds),
        state.step,
        state.round,
    ]


@lru_cache(maxsize=1 << 12)
def _offered(task: str, commands: tuple[str, ...]) -> tuple[int, ...]:
    """The most of the task's words in one command, their number in all commands, and the verbs that go with them."""
    shared = [_words(task) & _words(command) for command in commands]
    return max(map(len, shared), default=0), len(frozenset().union(*shared)), _verbs(commands, shared)


@lru_cache(maxsize=1 << 12)
def _done(task: str, deeds: tuple[str, ...]) -> tuple[int, ...]:
    """The task's words that no deed has, its words in each of the last two deeds, and the verbs that go with them."""
    shared = [_words(task) & _words(deed) for deed in deeds]
    last, before_last, *_ = [*map(len, reversed(shared)), NO_DEED, NO_DEED]
    return len(_words(task).difference(*shared)), last, before_last, _verbs(deeds, shared)


def _verbs(commands: tuple[str, ...], shared: list[frozenset[str]]) -> int:
    """The number of distinct first words, among the commands that share a word with the task."""
    return len({command.split()[0] for command, words in zip(commands, shared, strict=True) if words})


@lru_cache(maxsize=1 << 15)
def _words(text: str) -> frozenset[str]:
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    return frozenset(re.findall(r"\w+", text.casefold())) - ENGLISH_STOP_WORDS
