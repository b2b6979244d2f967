"""The regressor's interface, and the choice of one."""

from dataclasses import dataclass
from typing import Protocol

from t2spo_ray.config import EstimatorConfig
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.estimator.checkpoint import fetch_checkpoint
from t2spo_ray.method.estimator.features import COUNTERS
from t2spo_ray.method.estimator.reductions import standardized
from t2spo_ray.method.estimator.ridge import Ridge
from t2spo_ray.method.estimator.words import PHRASES
from t2spo_ray.types import Floats


class Predictor(Protocol):
    """A regressor that has been given its rows, with scikit-learn's interface."""

    def predict(self, features: Floats, /) -> Floats:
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


class Trees:
    """Extra trees, each of which draws a part of the rows."""

    def condition(self, features: Floats, labels: Floats) -> Predictor:
        from sklearn.compose import TransformedTargetRegressor
        from sklearn.ensemble import ExtraTreesRegressor

        trees = ExtraTreesRegressor(
            n_estimators=16,
            min_samples_leaf=5,
            max_features=0.5,
            bootstrap=True,
            max_samples=min(4096, len(labels)),
            random_state=0,
        )
        rescaled = TransformedTargetRegressor(
            trees, func=standardized, inverse_func=lambda z: labels.mean() + labels.std() * z, check_inverse=False
        )
        return rescaled.fit(features, labels)


def load_regressor(config: EstimatorConfig, device: str = "cpu") -> Regressor:
    """The regressor that `estimator.name` selects."""
    if config.name == "ridge":
        return Ridge(0 if config.features == "encoder" else PHRASES.stop)
    if config.name == "trees":
        return Trees()
    if config.name == "knn":
        return Neighbours(config.neighbours)
    from t2spo_ray.method.estimator.tabpfn_regressor import TabPFN

    tabpfn = TabPFN(fetch_checkpoint(config).path, config.ensemble, device)
    limits = {
        "history_rows": (config.capacity, tabpfn.max_rows),
        "svd_dims": (config.svd_dims, tabpfn.max_columns - COUNTERS),
    }
    for key, (asked, most) in limits.items():
        if asked > most:
            raise ConfigError(f"estimator.{key} is {asked}, and {config.checkpoint} is made for at most {most}")
    return tabpfn
