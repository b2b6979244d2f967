"""Ways to reduce the history's rows to the columns that a regressor reads. Each is fitted on the history alone."""

import numpy as np

from t2spo_ray.method.estimator.features import ROUND, STEP
from t2spo_ray.method.estimator.history import History
from t2spo_ray.method.estimator.ridge import Ridge
from t2spo_ray.method.estimator.words import COUNTS, PHRASES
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


class WholeRows:
    """All but the round, for a regressor that reads wide rows. A line through the rounds would overshoot the next."""

    def __init__(self, history: History) -> None:
        self.support = self(history.features)

    def __call__(self, features: Floats) -> Floats:
        return features[:, :ROUND]


class Probe:
    """The counts and the step as they are, and a ridge regression's prediction from the whole row.

    A stored row's prediction is from a fit without its group. One from a fit with the group would look far better
    than a new row's can be, and the regressor would lean on it too much.
    """

    def __init__(self, history: History) -> None:
        rows = history.features
        labels = standardized(history.labels)
        self._ridge = Ridge(PHRASES.stop).condition(rows[:, :ROUND], labels)
        held_out = np.empty(len(rows))
        for fold in range(FOLDS):
            inside = history.groups % FOLDS == fold
            held_out[inside] = self._ridge.predict_held_out(rows[inside, :ROUND], labels[inside])
        self.support = self._columns(rows, held_out)

    def __call__(self, features: Floats) -> Floats:
        return self._columns(features, self._ridge.predict(features[:, :ROUND]))

    def _columns(self, rows: Floats, predicted: Floats) -> Floats:
        return np.column_stack([rows[:, STEP], rows[:, COUNTS], predicted]).round(DECIMALS)


def standardized(labels: Floats) -> Floats:
    """The labels with mean 0 and deviation 1. Single precision drops the rounding errors that their scale leaves."""
    return ((labels - labels.mean()) / (labels.std() or 1)).astype(np.float32)
