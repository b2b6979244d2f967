"""Two ways to reduce the history's wide rows to the few columns that a regressor reads. Each is fitted on it alone."""

import numpy as np

from t2spo_ray.method.estimator.features import STEP
from t2spo_ray.method.estimator.history import History
from t2spo_ray.method.estimator.words import BAG, COUNTS, HIDDEN
from t2spo_ray.method.transitions import Numbers
from t2spo_ray.types import Floats

MIN_SCALE = 1e-8
DECIMALS = 5
"""Rows are rounded, so that equal states stay equal. A matrix product's last bits depend on the batch."""
FOLDS = 4


class Projection:
    """The paper's reduction: standardization and SVD."""

    def __init__(self, support: Floats, components: int) -> None:
        from sklearn.utils.extmath import randomized_svd

        scale = support.std(axis=0)
        self._mean = support.mean(axis=0)
        self._scale = np.where(scale < MIN_SCALE, 1.0, scale)
        standard = (support - self._mean) / self._scale
        _, strength, axes = randomized_svd(standard, min(components, *standard.shape), random_state=0)
        # Past the support's rank an axis holds only rounding errors, which TabPFN would scale up.
        self._axes = axes[strength > 1e-6].T
        self.support = self(support)

    def __call__(self, features: Floats) -> Floats:
        return ((features - self._mean) / self._scale @ self._axes).round(DECIMALS)


class Probes:
    """The counts and the step as they are, and a linear probe's prediction each for the bag and any hidden states."""

    def __init__(self, history: History) -> None:
        rows = history.features
        labels = standardized(history.labels)
        self._probes = [
            (part, _Probe(rows[:, part], labels, history.groups)) for part in (BAG, HIDDEN) if rows[:, part].size
        ]
        held_out = [probe.held_out for _, probe in self._probes]
        self.support = np.column_stack([rows[:, STEP], rows[:, COUNTS], *held_out]).round(DECIMALS)

    def __call__(self, features: Floats) -> Floats:
        predicted = [probe.predict(features[:, part]) for part, probe in self._probes]
        return np.column_stack([features[:, STEP], features[:, COUNTS], *predicted]).round(DECIMALS)


class _Probe:
    """A ridge regression.

    `held_out` has its prediction for each known row from a fit without that row's group. One from a fit with the
    group would look far better than a new row's can be, and the regressor would lean on it too much.
    """

    def __init__(self, known: Floats, labels: Floats, groups: Numbers) -> None:
        self._centre = known.mean(axis=0)
        folds = [groups % FOLDS == fold for fold in range(FOLDS)]
        parts = [known[fold] - self._centre for fold in folds]
        grams = [part.T @ part for part in parts]
        moments = [part.T @ labels[fold] for part, fold in zip(parts, folds, strict=True)]
        gram = np.sum(grams, axis=0, dtype=float)
        moment = np.sum(moments, axis=0, dtype=float)

        # A column's own variance evens out the huge columns of hidden states. The median restrains those of rare words.
        variance = gram.diagonal() / len(known)
        gram += np.diag(len(gram) * (variance + np.median(variance) + MIN_SCALE**2))
        self._weights = np.linalg.solve(gram, moment)
        self.held_out = np.empty(len(known))
        for fold, part, own_gram, own_moment in zip(folds, parts, grams, moments, strict=True):
            self.held_out[fold] = part @ np.linalg.solve(gram - own_gram, moment - own_moment).astype(part.dtype)

    def predict(self, rows: Floats) -> Floats:
        return (rows - self._centre) @ self._weights


def standardized(labels: Floats) -> Floats:
    """The labels with mean 0 and deviation 1. Single precision drops the rounding errors that their scale leaves."""
    return ((labels - labels.mean()) / (labels.std() or 1)).astype(np.float32)
