"""Ridge regression. Its predictions are linear in the labels, so a small change in rewards stays a small change."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from t2spo_ray.types import Floats

WORD_PENALTY = 100.0
"""A word counts for half of what it seems to be worth once it has been seen this often."""


@dataclass(frozen=True)
class Ridge:
    """The regressor. Its first `word_columns` columns are words, which are penalized more, since many are rare."""

    word_columns: int = 0

    def condition(self, features: Floats, labels: Floats) -> "RidgeFit":
        return RidgeFit(features, labels, self.word_columns)


class RidgeFit:
    """A fitted regression."""

    def __init__(self, features: Floats, labels: Floats, word_columns: int) -> None:
        self._used = np.flatnonzero((features != features[0]).any(axis=0))
        self._centre = features.mean(axis=0)[self._used]
        self._level = labels.mean()
        self._gram, self._moments = self._sums(features, labels)
        # A penalty by each column's own variance evens out the huge columns of hidden states.
        variance = self._gram.diagonal() / len(features)
        self._gram += np.diag(features.shape[1] * variance + WORD_PENALTY * (self._used < word_columns))
        self._weights = _solve(self._gram, self._moments)

    def predict(self, features: Floats, /) -> Floats:
        """The predicted label of each row."""
        return self._level + self._centred(features) @ self._weights

    def predict_held_out(self, features: Floats, labels: Floats) -> Floats:
        """For some of the rows that it was fitted to, the predictions of a fit without them."""
        gram, moments = self._sums(features, labels)
        return self._level + self._centred(features) @ _solve(self._gram - gram, self._moments - moments)

    def _sums(self, features: Floats, labels: Floats) -> tuple[Floats, Floats]:
        centred = self._centred(features)
        return (centred.T @ centred).astype(float), (labels - self._level).astype(centred.dtype) @ centred

    def _centred(self, features: Floats) -> Floats:
        return features.take(self._used, axis=1) - self._centre


def _solve(gram: Floats, moments: Floats) -> Floats:
    return np.asarray(scipy.linalg.cho_solve(scipy.linalg.cho_factor(gram), moments))
