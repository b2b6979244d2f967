"""Features from a state's words, in any language. They need no model, and mean the same from one task to the next."""

import re
import zlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import combinations_with_replacement

import numpy as np

from t2spo_ray.method.estimator.features import COUNTERS, State
from t2spo_ray.types import Floats

Words = frozenset[str]

BAG_WIDTH = 256
PHRASES_WIDTH = 768
COUNTS = slice(0, 9)
BAG = slice(COUNTS.stop, COUNTS.stop + BAG_WIDTH)
PHRASES = slice(BAG.stop, BAG.stop + PHRASES_WIDTH)
"""A model's hidden states follow these in a row."""

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
"""Thai, Lao, Burmese, Khmer, Japanese and Chinese have no spaces, so each of their characters counts as a word."""
WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")
CLAUSE_END = re.compile("[.,\n\u3002\uff0c]")
NO_ACTION = -1
CACHE = 1 << 12


class WordFeatures:
    """Counts of how much of the task a state shows, offers and has done, and hashed bags of its words and phrases."""

    def rows(self, states: Sequence[State]) -> Floats:
        """For each state: the counts, the words, the phrases and the counters."""
        rows: Floats = np.zeros((len(states), PHRASES.stop + COUNTERS), np.float32)
        past = _Past("", ())
        for row, state in zip(rows, states, strict=True):
            if past.actions is not state.actions or past.goal != state.goal or past.steps > state.step:
                past = _Past(state.goal, state.actions)
            past.advance(state.step)
            _fill(row, state, past)
        return rows


class _Past:
    """A summary of an episode's first actions. It is updated at each step, so an episode takes linear time."""

    def __init__(self, goal: str, actions: Sequence[str]) -> None:
        self.goal = goal
        self.actions = actions
        self.steps = 0
        self.words: set[str] = set()
        self.verbs: set[str] = set()
        self.bag = np.zeros(BAG_WIDTH, np.float32)
        self.phrases = np.zeros(PHRASES_WIDTH, np.float32)

    def advance(self, steps: int) -> None:
        task = _words(self.goal)
        for action in self.actions[self.steps : steps]:
            if new := _words(action) - self.words:
                self.words |= new
                self.bag += _bag("done", new, task)
            self.verbs |= _verbs(task, [action])
            self.phrases += _phrases("done", action, task, 2)
        self.steps = steps


def _fill(row: Floats, state: State, past: _Past) -> None:
    task = _words(state.goal)
    latest = state.actions[max(0, state.step - 2) : state.step][::-1]
    last = latest[0] if latest else ""
    in_last, in_last_but_one, *_ = [len(task & _words(action)) for action in latest] + [NO_ACTION, NO_ACTION]
    in_sight, shown_words, shown_phrases = _shown(state.observation, state.goal)
    offered_counts, offered_phrases = _offered(task, state.commands)
    undone = len(task - past.words)
    counts = len(task), in_sight, *offered_counts, undone, in_last, in_last_but_one, len(past.verbs)
    row[COUNTS] = counts
    row[BAG] = _bag("task", task, task) + shown_words + _bag("last", _words(last), task) + past.bag
    row[PHRASES] = shown_phrases + offered_phrases + _phrases("last", last, task, 3) + past.phrases.clip(-1, 1)
    row[PHRASES] += _elapsed(state.step) + _pairs(counts)
    row[-COUNTERS:] = state.step, state.round


@lru_cache(CACHE)
def _shown(observation: str, goal: str) -> tuple[int, Floats, Floats]:
    """The number of the task's words in an observation, its bag of words, and its bag of phrases."""
    task = _words(goal)
    text = observation.replace(goal, "")  # some environments repeat the task
    words = _words.__wrapped__(text)  # a cache of long observations' words would be large
    return len(task & words), _bag.__wrapped__("shown", words, task), _phrases.__wrapped__("shown", text, task, 3)


@lru_cache(CACHE)
def _offered(task: Words, commands: tuple[str, ...]) -> tuple[tuple[int, int, int], Floats]:
    """The most of the task's words in one command, their number in all, and the verbs with them; and the phrases."""
    shared = [task & _words(command) for command in commands]
    counts = max(map(len, shared), default=0), len(frozenset().union(*shared)), len(_verbs(task, commands))
    return counts, np.clip(sum(_phrases("offered", command, task, 2) for command in commands), -1, 1)


def _verbs(task: Words, commands: Sequence[str]) -> set[str]:
    """The first words of the commands that share a word with the task."""
    return {WORD.findall(command.casefold())[0] for command in commands if not task.isdisjoint(_words(command))}


@lru_cache(CACHE)
def _elapsed(step: int) -> Floats:
    """A column for each of 1, 1.4, 2, 2.8, 4 and so on that the step has passed. A line cannot follow time alone."""
    return _hashed([f"step {mark}" for mark in range(1 + int(2 * np.log2(step + 1)))], PHRASES_WIDTH)


@lru_cache(CACHE)
def _pairs(counts: tuple[int, ...]) -> Floats:
    """A column for each count's value, and for each two together. Those mark the stages of a task."""
    return _hashed((f"counts {pair}" for pair in combinations_with_replacement(enumerate(counts), 2)), PHRASES_WIDTH)


@lru_cache(CACHE)
def _bag(field: str, words: Words, task: Words) -> Floats:
    """The hashed words. A word gets another column if the task has it, since it then means more."""
    return _hashed((f"{field} {word} {word in task}" for word in words), BAG_WIDTH)


@lru_cache(CACHE)
def _phrases(field: str, text: str, task: Words, longest: int) -> Floats:
    """The hashed runs of words within clauses, which tell "north is a hole" from "south is a hole".

    Each also counts with `*` for the task's words, so that what is learned on one task holds for others.
    """
    found = set()
    for clause in CLAUSE_END.split(text.casefold()):
        literal = tuple(WORD.findall(clause))
        for words in {literal, tuple("*" if word in task else word for word in literal)}:
            for start in range(len(words)):
                phrase = field
                for word in words[start : start + longest]:
                    found.add(phrase := f"{phrase} {word}")
    return _hashed(found, PHRASES_WIDTH)


def _hashed(texts: Iterable[str], width: int) -> Floats:
    """Each text adds 1 or -1 to a column."""
    # Not `hash`, which differs from one process to the next.
    counts = np.bincount([zlib.crc32(text.encode()) % (2 * width) for text in texts], minlength=2 * width)
    return np.subtract(counts[width:], counts[:width], dtype=np.float32)


@lru_cache(CACHE)
def _words(text: str) -> Words:
    return frozenset(WORD.findall(text.casefold()))
