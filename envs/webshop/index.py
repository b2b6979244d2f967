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
from itertools import count
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from envs.webshop.analysis import analyse
from envs.webshop.columns import Rows, mapped, write_rows

K1 = np.float32(0.9)
B = np.float32(0.4)
MAX_TERMS = 1024
"""Lucene refuses a query with more distinct terms."""


def build_index(documents: Iterable[str], folder: Path) -> None:
    """Write the search index of the documents."""
    from scipy.sparse import csr_array

    numbers: dict[str, int] = defaultdict(count().__next__)
    terms, frequencies, lengths, ends = array("i"), array("f"), array("i"), array("i", [0])
    for document in documents:
        counts = Counter(analyse(document))
        terms.extend(map(numbers.__getitem__, counts))
        frequencies.extend(counts.values())
        lengths.append(counts.total())
        ends.append(len(terms))
    vocabulary = sorted(numbers)
    places = np.argsort([numbers[term] for term in vocabulary]).astype(np.int32)
    postings = csr_array((frequencies, places[terms], ends), (len(lengths), len(vocabulary))).tocsc()
    write_rows(folder / "terms", vocabulary)
    np.save(folder / "lengths.npy", lengths)
    np.save(folder / "runs.npy", postings.indptr)
    np.save(folder / "holders.npy", postings.indices)
    np.save(folder / "divisors.npy", 1 + postings.data * _inverse_norms(np.array(lengths))[postings.indices])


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
