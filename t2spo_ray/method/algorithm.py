"""The interface of an algorithm: a batch of episodes in, an advantage for each step or token out."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import ValidationError

from t2spo_ray.config import AlgorithmConfig, Section
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.attributes import Attributes
from t2spo_ray.method.estimator.history import steps_to_success
from t2spo_ray.types import Advantages, Batch, Floats, Needs

if TYPE_CHECKING:
    from t2spo_ray.method.estimator.base import Estimator


class Algorithm(ABC):
    """A rule for advantages. One object serves a whole run, so it can keep state from round to round."""

    needs = Needs()
    """An object may set its own in `__init__`, as from its options."""
    estimator: "Estimator | None" = None
    """The estimator that `needs` asks for. It is set before the first batch, and saved with the algorithm."""
    ignores: ClassVar[tuple[str, ...]] = ()
    """Config keys or sections that have no effect on it. A user who sets one is told so."""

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
        """The advantage of each step of the batch, or of each token, and any metrics."""

    def history_labels(self, batch: Batch) -> Floats:
        """The estimator's training label for each step's state. NaN keeps a step out of its history.

        The default is T2SPO's label: the steps left, in successful episodes. An estimator of state values asks twice:
        without its predictions, for labels to test them against, and then with them.
        """
        return steps_to_success(batch.episodes)

    def save(self, folder: Path) -> None:
        """Write the algorithm's state into an empty folder of a checkpoint.

        By default that is its attributes which are arrays or JSON data. If any other has changed, a resume is refused.
        """
        self._attributes.save(folder)

    def restore(self, folder: Path) -> None:
        """Read what `save` wrote."""
        self._attributes.restore(folder)

    @cached_property
    def _attributes(self) -> Attributes:
        return Attributes(self)


def one_for_each_step(values: Floats, batch: Batch, origin: str) -> Floats:
    """The values as an array of floats. Any other length than the batch's is refused, naming their `origin`."""
    array = np.asarray(values, float)
    if array.shape != (len(batch.steps),):
        raise ConfigError(f"{origin} must give one number for each of {len(batch.steps)} steps, not {array.shape}")
    return array
