"""A frozen copy of the history that predicts its labels for new states."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from t2spo_ray.config import EstimatorConfig
from t2spo_ray.method.estimator.regressors import Regressor
from t2spo_ray.types import Floats

MAX_DISTANCE = 100.0
MIN_SCALE = 1e-8
DECIMALS = 5
QUERIES_AT_ONCE = 2048
SPREAD = [0.1, 0.9]


class Support(Protocol):
    """Rows with their labels."""

    features: Floats
    labels: Floats


class Projection:
    """Standardization and SVD, fitted on the support alone."""

    def __init__(self, support: Floats, components: int) -> None:
        from sklearn.utils.extmath import randomized_svd

        scale = support.std(axis=0)
        self._mean = support.mean(axis=0)
        self._scale = np.where(scale < MIN_SCALE, 1.0, scale)
        standard = (support - self._mean) / self._scale
        _, strength, axes = randomized_svd(standard, min(components, *standard.shape), random_state=0)
        # Past the support's rank an axis holds only rounding errors, which TabPFN would scale up.
        self._axes = axes[strength > 1e-6].T

    def __call__(self, features: Floats) -> Floats:
        # The product's last bits vary with the batch. States recur, and TabPFN v2's quantile transform
        # jumps at a repeated value, so equal states must give exactly equal rows.
        return ((features - self._mean) / self._scale @ self._axes).round(DECIMALS)


class Snapshot:
    """A regressor prompted with the history as it is now. Later changes to the history do not reach it.

    Predictions are clipped to `bounds`, by default those of a distance.
    """

    def __init__(
        self, history: Support, regressor: Regressor, config: EstimatorConfig, bounds: tuple[float, float] | None = None
    ) -> None:
        self.rows = len(history.labels)
        self._bounds = bounds or (0, max(MAX_DISTANCE, history.labels.max()))
        # Counts are few, and each means something by itself.
        self._project = np.asarray if config.features == "words" else Projection(history.features, config.svd_dims)
        self._mean_label = history.labels.mean()
        self._label_spread = np.ptp(np.quantile(history.labels, SPREAD))
        support = self._project(history.features)
        # tabpfn rejects a table whose rows are all the same; the best prediction from one is its mean label.
        self._model = regressor.condition(support, history.labels.copy()) if np.ptp(support, axis=0).any() else None

    def predict(self, features: Floats) -> Floats:
        """The predicted label of each state; NaN where the features or the prediction are not finite."""
        distance = self._ask(features, lambda rows: self._model.predict(rows) if self._model else self._mean_label)
        return np.where(np.isfinite(distance), distance.clip(*self._bounds), np.nan)

    def confidence(self, features: Floats) -> Floats:
        """How sure TabPFN is of each row: 0 where its 80% interval is as wide as that of all labels, 1 for a point."""
        model = self._model
        if not model or not self._label_spread:
            return np.zeros(len(features))
        width = self._ask(
            features, lambda rows: np.ptp(model.predict(rows, output_type="quantiles", quantiles=SPREAD), 0)
        )
        return np.nan_to_num(1 - width / self._label_spread).clip(0, 1)

    def _ask(self, features: Floats, question: Callable[[Floats], Floats]) -> Floats:
        """The answer for each row. States recur within a group, so each distinct row is asked about once."""
        answers = np.full(len(features), np.nan)
        usable = np.isfinite(features).all(axis=1)
        distinct, places = np.unique(self._project(features[usable]), axis=0, return_inverse=True)
        found = np.empty(len(distinct))
        for start in range(0, len(distinct), QUERIES_AT_ONCE):
            found[start : start + QUERIES_AT_ONCE] = question(distinct[start : start + QUERIES_AT_ONCE])
        answers[usable] = found[places]
        return answers
