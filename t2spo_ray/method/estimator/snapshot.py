"""A frozen copy of the history that predicts its labels for new states."""

import numpy as np

from t2spo_ray.config import EstimatorConfig
from t2spo_ray.method.estimator.history import History
from t2spo_ray.method.estimator.reductions import Probes, Projection
from t2spo_ray.method.estimator.regressors import Regressor
from t2spo_ray.types import Floats

MAX_DISTANCE = 100.0
QUERIES_AT_ONCE = 2048


class Snapshot:
    """A regressor prompted with the history as it is now. Predictions are clipped to `bounds`."""

    def __init__(
        self,
        history: History,
        regressor: Regressor,
        config: EstimatorConfig,
        bounds: tuple[float, float] = (0, MAX_DISTANCE),
    ) -> None:
        self._bounds = bounds
        is_encoded = config.features == "encoder"
        self._project = Projection(history.features, config.svd_dims) if is_encoded else Probes(history)
        self._mean_label = history.labels.mean()
        support = self._project.support
        # tabpfn rejects a table whose rows are all the same; the best prediction from one is its mean label.
        self._model = regressor.condition(support, history.labels.copy()) if np.ptp(support, axis=0).any() else None

    def predict(self, features: Floats) -> Floats:
        """The predicted label of each state; NaN where the features or the prediction are not finite."""
        predicted = np.full(len(features), np.nan)
        usable = np.isfinite(features).all(axis=1)
        # States recur within a group, so each distinct row is predicted once.
        distinct, places = np.unique(self._project(features[usable]), axis=0, return_inverse=True)
        found = np.full(len(distinct), self._mean_label)
        if self._model:
            for start in range(0, len(distinct), QUERIES_AT_ONCE):
                part = slice(start, start + QUERIES_AT_ONCE)
                found[part] = self._model.predict(distinct[part])
        predicted[usable] = found[places]
        return np.where(np.isfinite(predicted), predicted.clip(*self._bounds), np.nan)
