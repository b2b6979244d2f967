"""BM25 with Lucene's arithmetic, so that rankings are upstream's to the last tie.

A term's postings are a run of two arrays: the documents that hold it, and for each `1 + frequency / norm`. The
term adds `weight - weight / that` to a document's score, all in float32; the terms are summed in float64.
"""

import math
from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import count, islice
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap
from numpy.typing import NDArray

from envs.webshop.analysis import analyse
from envs.webshop.columns import Rows, mapped, write_rows

K1 = np.float32(0.9)
B = np.float32(0.4)
MAX_TERMS = 1024
"""Lucene refuses a query with more distinct terms."""
BATCH = 4096
"""Documents whose postings are in memory at once, while an index is built."""


def build_index(documents: Iterable[str], folder: Path) -> None:
    """Write the search index of the documents.

    Postings go to disk in batches as they come, and then each batch is dealt out to its terms' runs.
    """
    numbers: dict[str, int] = defaultdict(count().__next__)
    batches: list[Path] = []
    lengths = array("i")
    documents = iter(documents)
    while batch := list(islice(documents, BATCH)):
        terms = array("i")
        frequencies = array("i")
        sizes = []
        for document in batch:
            counts = Counter(analyse(document))
            terms.extend(map(numbers.__getitem__, counts))
            frequencies.extend(counts.values())
            sizes.append(len(counts))
            lengths.append(counts.total())
        owners = np.repeat(np.arange(len(lengths) - len(batch), len(lengths), dtype=np.int32), sizes)
        batches.append(folder / f"batch-{len(batches)}.npy")
        np.save(batches[-1], np.stack([terms, owners, frequencies]))

    vocabulary = sorted(numbers)
    write_rows(folder / "terms", vocabulary)
    np.save(folder / "lengths.npy", lengths)
    places = np.argsort([numbers[term] for term in vocabulary])
    _invert(batches, places, _inverse_norms(np.array(lengths)), folder)


def _invert(batches: list[Path], places: NDArray[np.intp], inverse_norms: NDArray[np.float32], folder: Path) -> None:
    starts = np.zeros(len(places) + 1, np.int64)
    for batch in batches:
        np.add.at(starts, places[np.load(batch)[0]] + 1, 1)
    np.save(folder / "runs.npy", np.cumsum(starts, out=starts))
    holders = open_memmap(folder / "holders.npy", "w+", np.int32, (int(starts[-1]),))
    divisors = open_memmap(folder / "divisors.npy", "w+", np.float32, holders.shape)
    for batch in batches:
        postings = np.load(batch)
        terms, owners, frequencies = postings[:, np.argsort(postings[0], kind="stable")]
        present, firsts, sizes = np.unique(terms, return_index=True, return_counts=True)
        slots = np.repeat(starts[places[present]] - firsts, sizes) + np.arange(len(terms))
        holders[slots] = owners
        divisors[slots] = 1 + frequencies.astype(np.float32) * inverse_norms[owners]
        starts[places[present]] += sizes
        batch.unlink()


def _inverse_norms(lengths: NDArray[np.int32]) -> NDArray[np.float32]:
    """Lucene stores a length in one byte, which keeps only the top four bits of its excess over 24."""
    excess = np.maximum(lengths - 24, 0)
    lost = excess & ((1 << np.maximum(np.frexp(excess)[1] - 4, 0)) - 1)
    average = np.float32(lengths.sum(dtype=np.int64) / max(1, np.count_nonzero(lengths)) or 1)
    return 1 / (K1 * ((1 - B) + B * (lengths - lost).astype(np.float32) / average))


class Index:
    """A search index on disk. Among equal scores, the document with the lower `tie_ranks` comes first."""

    def __init__(self, folder: Path, tie_ranks: NDArray[np.int32]) -> None:
        self._terms = Rows(folder / "terms")
        self._runs = mapped(folder / "runs.npy")
        self._holders = mapped(folder / "holders.npy")
        self._divisors = mapped(folder / "divisors.npy")
        self._documents = int(np.count_nonzero(mapped(folder / "lengths.npy")))
        self._tie_ranks = tie_ranks
        self._run = lru_cache(maxsize=1 << 14)(self._find_run)

    def search(self, query: str, limit: int) -> tuple[NDArray[np.intp], NDArray[np.float32]] | None:
        """The best documents and their scores, or None where Lucene would refuse the query."""
        counts = Counter(analyse(query))
        if len(counts) > MAX_TERMS:
            return None
        totals = np.zeros(len(self._tie_ranks))
        for term, repeats in counts.items():
            run = self._run(term)
            holders = self._holders[run]
            divisors = self._divisors[run]
            idf = math.log(1 + (self._documents - len(holders) + 0.5) / (len(holders) + 0.5))
            weight = np.float32(repeats) * np.float32(idf)
            np.add.at(totals, holders, (weight - weight / divisors).astype(np.float64))
        found = np.flatnonzero(totals > 0)
        scores = totals[found].astype(np.float32)
        if len(found) > limit:
            near = np.flatnonzero(scores >= np.partition(scores, -limit)[-limit])
            found = found[near]
            scores = scores[near]
        best = np.lexsort((self._tie_ranks[found], -scores))[:limit]
        return found[best], scores[best]

    def _find_run(self, term: str) -> slice:
        place = bisect_left(self._terms, term)
        known = place < len(self._terms) and self._terms[place] == term
        return slice(*self._runs[place : place + 2].tolist()) if known else slice(0)
