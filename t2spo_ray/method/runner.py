"""An algorithm together with its estimator, for use outside the trainer's actors."""

from typing import TYPE_CHECKING

from t2spo_ray.config import Config
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.algorithm import Algorithm
from t2spo_ray.method.registry import algorithm_needs, checked_advantages, load_algorithm
from t2spo_ray.types import Advantages, Batch, Episode, Estimates, Metrics

if TYPE_CHECKING:
    from t2spo_ray.method.estimator.base import BaseMemory


def load_memory(config: Config, algorithm: Algorithm, device: str = "cpu") -> "BaseMemory":
    """The kind of memory that the algorithm needs."""
    from t2spo_ray.method.estimator.memory import Memory
    from t2spo_ray.method.estimator.prior import PriorMemory

    if algorithm.needs.prior:
        return PriorMemory(config.estimator, algorithm, device)
    return Memory(config.estimator, config.credit, device, algorithm)


class AlgorithmRunner:
    """Does for a round's episodes what the memory and the learner do in training, short of the update."""

    def __init__(self, config: Config, device: str = "cpu") -> None:
        self.algorithm, needs = load_algorithm(config.algorithm), algorithm_needs(config)
        if needs.critic:
            raise ConfigError(f"{config.algorithm.name} needs a critic, which only `t2spo train` has. Choose another")
        self.memory = load_memory(config, self.algorithm, device) if needs.estimator else None
        self.metrics: Metrics = {}
        """Of the last round, under `algorithm/` and `estimator/`."""

    def advantages(self, episodes: list[Episode]) -> Advantages:
        """The advantages of a round's episodes, which then enter the history."""
        estimates = self.memory.score(episodes) if self.memory else Estimates.none(episodes)
        found = checked_advantages(self.algorithm, Batch(episodes, estimates))
        self.metrics = {f"algorithm/{key}": value for key, value in found.metrics.items()}
        self.metrics |= {
            f"estimator/{key}": value for key, value in (self.memory.report if self.memory else {}).items()
        }
        return found
