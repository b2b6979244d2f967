"""An algorithm together with its state: the stage of a round that gives credit."""

from dataclasses import replace
from typing import Any

import numpy as np

from t2spo_ray.config import Config
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.algorithm import Algorithm, one_for_each_step
from t2spo_ray.method.estimator.base import Estimator
from t2spo_ray.method.estimator.values import ValueEstimator
from t2spo_ray.method.registry import algorithm_needs, load_algorithm
from t2spo_ray.method.t2spo import DistanceEstimator
from t2spo_ray.types import Advantages, Batch, Episode, Estimates, Metrics, Readings, ScoredBatch

BY_STEP = ("per_step", "value_targets", "credit", "state_values", "action_values")
"""The fields of `Advantages` that have a number for each step."""


class Memory:
    """The algorithm that a config names, and its estimator if it needs one."""

    def __init__(self, config: Config, device: str = "cpu") -> None:
        self.algorithm = load_algorithm(config.algorithm)
        self.estimator: Estimator | None = None
        needs = algorithm_needs(config)
        if needs.prior:
            estimator = config.estimator.resolved(for_values=True)
            self.estimator = ValueEstimator(estimator, self.algorithm.history_labels, device)
        elif needs.estimator:
            self.estimator = DistanceEstimator(config.estimator, config.credit, self.algorithm.history_labels, device)

    def credit(self, episodes: list[Episode], readings: Readings) -> tuple[ScoredBatch, Metrics]:
        """A round's episodes with their advantages, and the metrics. They enter the history once they are scored."""
        estimates = self.estimator.score(episodes, readings.hidden) if self.estimator else Estimates.none(episodes)
        advantages = _checked(self.algorithm, Batch(episodes, estimates, readings.values, readings.bootstrap_values))
        if advantages.credit is not None:
            note = np.where(advantages.credit == 0, advantages.no_credit, "")
            estimates = replace(estimates, credit=advantages.credit, mask=advantages.credit != 0, note=note)
        metrics = {f"algorithm/{key}": value for key, value in advantages.metrics.items() if np.isfinite(value)}
        if self.estimator:
            metrics |= {f"estimator/{key}": value for key, value in self.estimator.metrics.items()}
        return ScoredBatch(episodes, readings, estimates, advantages), metrics


def refuse_critic(config: Config) -> None:
    """Refuse an algorithm that needs a critic, where there is no learner to train one."""
    if algorithm_needs(config).critic:
        raise ConfigError(f"{config.algorithm.name} needs a critic, which only `t2spo train` has. Choose another")


def _checked(algorithm: Algorithm, batch: Batch) -> Advantages:
    """The algorithm's result for the batch, as floats of the right shape."""
    name = algorithm.config.name
    result = algorithm.advantages(batch)
    if not isinstance(result, Advantages):
        raise ConfigError(f"{name}: `advantages` must return t2spo_ray.Advantages, not {type(result).__name__}")
    if algorithm.needs.critic and result.value_targets is None:
        raise ConfigError(f"{name} needs a critic, so its Advantages must have value_targets")
    try:
        metrics = {key: float(value) for key, value in result.metrics.items()}
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name} gave a metric that is no number: {error}") from error
    given = [field for field in BY_STEP if field == "per_step" or getattr(result, field) is not None]
    arrays: dict[str, Any] = {
        field: one_for_each_step(getattr(result, field), batch, f"{name}'s {field}") for field in given
    }
    return replace(result, metrics=metrics, **arrays)
