"""A frozen copy of the history that predicts its labels for new states."""

import numpy as np

from t2spo_ray.config import EstimatorConfig
from t2spo_ray.method.estimator.history import History
from t2spo_ray.method.estimator.reductions import Probe, Projection, WholeRows
from t2spo_ray.method.estimator.regressors import Regressor
from t2spo_ray.method.estimator.ridge import Ridge
from t2spo_ray.method.transitions import numbered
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
        self._project: Projection | WholeRows | Probe
        if config.features == "encoder":
            self._project = Projection(history.features, config.svd_dims)
        else:
            self._project = WholeRows(history) if isinstance(regressor, Ridge) else Probe(history)
        self._mean_label = history.labels.mean()
        support = self._project.support
        # tabpfn rejects a table whose rows are all the same; the best prediction from one is its mean label.
        self._model = regressor.condition(support, history.labels.copy()) if (support != support[0]).any() else None

    def predict(self, features: Floats) -> Floats:
        """The predicted label of each state; NaN where the features or the prediction are not finite."""
        predicted = np.full(len(features), np.nan)
        usable = np.isfinite(features).all(axis=1)
        # States recur within a group, so each distinct row is predicted once.
        rows = self._project(features if usable.all() else features[usable])
        places = numbered(hash(row.tobytes()) for row in rows)
        distinct = np.unique(places, return_index=True)[1]
        found = np.full(len(distinct), self._mean_label)
        if self._model:
            for start in range(0, len(distinct), QUERIES_AT_ONCE):
                part = slice(start, start + QUERIES_AT_ONCE)
                found[part] = self._model.predict(rows[distinct[part]])
        predicted[usable] = found[places]
        return np.where(np.isfinite(predicted), predicted.clip(*self._bounds), np.nan)
