"""The frozen text encoder, and the features that it gives a state."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from t2spo_ray.method.estimator.features import State
from t2spo_ray.modeling.hub import loading
from t2spo_ray.types import Floats

CACHED_TEXTS = 100_000
SPARE_TOKENS = 4
"""Room for the model's special tokens, and for a word that a cut turns into more tokens."""


class Encoder:
    """The paper's features: a frozen sentence-transformers model, behind an LRU cache of embeddings."""

    def __init__(self, folder: Path, device: str = "cpu", cache_size: int = CACHED_TEXTS) -> None:
        from sentence_transformers import SentenceTransformer

        with loading("estimator.encoder", folder):
            self._model = SentenceTransformer(str(folder), device=device, local_files_only=True)
        self._cache: OrderedDict[str, NDArray[np.float32]] = OrderedDict()
        self._cache_size = cache_size
        self.encoded = 0
        """How many texts have gone through the model."""

    def encode(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """The embedding of each text. Only texts that are not in the cache go through the model."""
        distinct = dict.fromkeys(texts)
        new = [text for text in distinct if text not in self._cache]
        if new:
            for text, vector in zip(new, self._embed(new), strict=True):
                self._cache[text] = vector.copy()
            self.encoded += len(new)
        vectors = np.stack([self._cache[text] for text in texts])
        for text in distinct:
            self._cache.move_to_end(text)
        while len(self._cache) > self._cache_size:
            self._cache.popitem(last=False)
        return vectors

    def cached(self) -> tuple[list[str], NDArray[np.float32]]:
        """The cache's texts and embeddings, least recently used first."""
        return [*self._cache], np.array([*self._cache.values()], np.float32)

    def restore(self, texts: list[str], vectors: NDArray[np.float32], encoded: int) -> None:
        """Replace the cache with what `cached` returned.

        An embedding's last bits depend on its batch, so encoding these again would not give the same run.
        """
        self._cache = OrderedDict((text, vector.copy()) for text, vector in zip(texts, vectors, strict=True))
        self.encoded = encoded

    def rows(self, states: Sequence[State]) -> Floats:
        """For each state, the embeddings of its texts side by side, and then the counters."""
        embeddings = self.encode([text for state in states for text in state.texts]).reshape(len(states), -1)
        return np.hstack([embeddings, [(state.step, state.round) for state in states]], dtype=float)

    def _embed(self, texts: list[str]) -> list[NDArray[np.float32]]:
        """The embedding of each text: the mean of its pieces', since the model would cut a long text off."""
        pieces = [self._pieces(text) for text in texts]
        vectors = self._model.encode([piece for each in pieces for piece in each], show_progress_bar=False)
        return [each.mean(axis=0) for each in np.split(vectors, np.cumsum([*map(len, pieces)])[:-1])]

    def _pieces(self, text: str) -> list[str]:
        """The text in pieces of about equal length, each of which fits the model."""
        room = self._model.max_seq_length - SPARE_TOKENS
        if len(text.encode(errors="replace")) <= room:
            return [text]
        spans = self._model.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts = [start for start, _ in spans["offset_mapping"]]
        count = math.ceil(len(starts) / room)
        cuts = [0, *(starts[len(starts) * at // count] for at in range(1, count)), len(text)]
        return [text[start:end] for start, end in pairwise(cuts)]
