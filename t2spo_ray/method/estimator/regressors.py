"""The regressor's interface, and the simple regressors that TabPFN is compared with."""

from dataclasses import dataclass
from typing import Any, Protocol

from t2spo_ray.config import EstimatorConfig
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.estimator.checkpoint import fetch_checkpoint
from t2spo_ray.method.estimator.features import COUNTERS
from t2spo_ray.types import Floats


class Predictor(Protocol):
    """A regressor that has been given its rows, with scikit-learn's interface."""

    def predict(self, features: Floats, /, **options: Any) -> Floats:
        """The predicted label of each row."""


class Regressor(Protocol):
    """A way to predict labels from labelled rows."""

    def condition(self, features: Floats, labels: Floats) -> Predictor:
        """A predictor that is fitted to these rows, or prompted with them. The regressor itself does not change."""


@dataclass(frozen=True)
class Neighbours:
    """The mean label of the `k` nearest rows."""

    k: int

    def condition(self, features: Floats, labels: Floats) -> Predictor:
        from sklearn.neighbors import KNeighborsRegressor

        return KNeighborsRegressor(min(self.k, len(labels))).fit(features, labels)


def load_regressor(config: EstimatorConfig, device: str = "cpu") -> Regressor:
    """The regressor that `estimator.name` selects."""
    if config.name == "knn":
        return Neighbours(config.neighbours)
    from t2spo_ray.method.estimator.tabpfn_regressor import TabPFN

    tabpfn = TabPFN(fetch_checkpoint(config).path, config.ensemble, device)
    for key, most in {"history_rows": tabpfn.max_rows, "svd_dims": tabpfn.max_columns - COUNTERS}.items():
        if getattr(config, key) > most:
            raise ConfigError(
                f"estimator.{key} is {getattr(config, key)}, and {config.checkpoint} is made for at most {most}"
            )
    return tabpfn
