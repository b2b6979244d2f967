"""The interface of an algorithm: a batch of episodes in, an advantage for each step out."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from pydantic import ValidationError

from t2spo_ray.config import AlgorithmConfig, Section
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.estimator.history import steps_to_success
from t2spo_ray.types import Advantages, Batch, Floats


@dataclass(frozen=True)
class Needs:
    """What the trainer must run for an algorithm."""

    estimator: bool = False
    """Fills `Batch.estimates`."""
    critic: bool = False
    """Fills `Batch.values` and `Batch.bootstrap_values`, and makes the likelihood ratio one for each turn."""
    prior: bool = False
    """With `estimator`: it learns `history_labels` as state values, and fills `Estimates.prior` and nothing else."""


class Algorithm(ABC):
    """A rule for advantages. What it carries from round to round is its estimator's history, which checkpoints hold."""

    needs = Needs()

    class Options(Section):
        """The keys of `algorithm.options`. A subclass that has any declares its own `Options`."""

    def __init__(self, config: AlgorithmConfig) -> None:
        self.config = config
        try:
            self.options = self.Options.model_validate(config.options)
        except ValidationError as error:
            faults = [f"algorithm.options.{each['loc'][0]}: {each['msg']}" for each in error.errors() if each["loc"]]
            known = ", ".join(self.Options.model_fields) or "none"
            raise ConfigError(f"{'; '.join(faults) or error}. The options of {config.name}: {known}") from None

    @abstractmethod
    def advantages(self, batch: Batch) -> Advantages:
        """The advantage of each step of the batch, and any metrics."""

    def history_labels(self, batch: Batch) -> Floats:
        """What the estimator should learn to predict for each step's state; NaN keeps a step out of the history.

        The batch has the snapshot's predictions, but no credit yet. The default is T2SPO's label: the steps left, in
        successful episodes. For a prior it is also asked without predictions, for labels that can test them.
        """
        return steps_to_success(batch.episodes)


def one_for_each_step(values: Floats, batch: Batch, origin: str) -> Floats:
    """The values as an array of floats. Any other length than the batch's is refused, naming their `origin`."""
    array = np.asarray(values, float)
    if array.shape != (len(batch.steps),):
        raise ConfigError(f"{origin} must give one number for each of {len(batch.steps)} steps, not {array.shape}")
    return array
