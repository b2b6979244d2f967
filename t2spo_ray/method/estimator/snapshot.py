"""A frozen copy of the history that predicts its labels for new states."""

from collections.abc import Callable

import numpy as np

from t2spo_ray.config import EstimatorConfig
from t2spo_ray.method.estimator.history import History
from t2spo_ray.method.estimator.reductions import Probes, Projection
from t2spo_ray.method.estimator.regressors import Regressor
from t2spo_ray.types import Evidence, Floats

MAX_DISTANCE = 100.0
QUERIES_AT_ONCE = 2048
SPREAD = [0.1, 0.9]
CITED = 3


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
        self._sources = history.sources
        is_encoded = config.features == "encoder"
        self._project = Projection(history.features, config.svd_dims) if is_encoded else Probes(history)
        self._mean_label = history.labels.mean()
        self._label_spread = np.ptp(np.quantile(history.labels, SPREAD))
        support = self._project.support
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

    def evidence(self, features: Floats) -> list[list[Evidence]] | None:
        """For each row, the history's states that are nearest in the columns that the regressor reads."""
        from sklearn.neighbors import KDTree

        if not (self._sources and self._model):
            return None
        support = self._project.support[-len(self._sources) :]
        scale = np.where(np.ptp(support, axis=0), support.std(axis=0), 1)
        asked = np.nan_to_num(self._project(features) / scale, posinf=0, neginf=0)
        nearest = KDTree(support / scale).query(asked, min(CITED, len(support)), return_distance=False)
        return [[self._sources[index] for index in row] for row in nearest]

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
