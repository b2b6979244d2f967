"""The table of built-in algorithms, and the loading of a user's own."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from t2spo_ray.config import AlgorithmConfig, Config, names_a_function
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.algorithm import Algorithm, Needs
from t2spo_ray.packages import load_attribute
from t2spo_ray.types import Advantages, Batch, Episode, Floats

ALGORITHMS = {
    "t2spo-gae": "t2spo_ray.method.gae:T2SPOGAE",
    "t2spo": "t2spo_ray.method.t2spo:T2SPO",
    "t2spo-gigpo": "t2spo_ray.method.t2spo:T2SPOGiGPO",
    "t2spo-ppo": "t2spo_ray.method.t2spo:T2SPOPPO",
    "t2spo-graph": "t2spo_ray.method.graph:T2SPOGraph",
    "graph": "t2spo_ray.method.graph:Graph",
    "grpo": "t2spo_ray.method.grpo:GRPO",
    "gigpo": "t2spo_ray.method.gigpo:GiGPO",
    "ppo": "t2spo_ray.method.ppo:PPO",
    "rloo": "t2spo_ray.method.rloo:RLOO",
}
"""The class behind each value of `algorithm.name`."""

AdvantageFunction = Callable[[list[Episode], Floats, AlgorithmConfig], Floats]


class FunctionAlgorithm(Algorithm):
    """A user's function `(episodes, credit, config)`, which finds its options in `config.options`."""

    needs = Needs(estimator=True)

    def __init__(self, config: AlgorithmConfig, function: AdvantageFunction) -> None:
        self.config = config
        self._function = function

    def advantages(self, batch: Batch) -> Advantages:
        return Advantages(self._function(batch.episodes, batch.estimates.credit, self.config))


def load_algorithm(config: AlgorithmConfig) -> Algorithm:
    """The algorithm that `config.name` names: a built-in one, or a class or function in a user's file."""
    found = pkgutil.resolve_name(ALGORITHMS[config.name]) if config.name in ALGORITHMS else _from_file(config.name)
    if isinstance(found, type) and issubclass(found, Algorithm):
        return found(config)
    return FunctionAlgorithm(config, found)


def algorithm_needs(config: Config) -> Needs:
    """What a run's algorithm needs. An unknown name, a bad option, or seeds that nothing would read are refused."""
    algorithm = load_algorithm(config.algorithm)
    # A function cannot declare its needs, so `credit.weight=0` spares it the estimator.
    needs = Needs() if isinstance(algorithm, FunctionAlgorithm) and not config.credit.weight else algorithm.needs
    if config.estimator.seed_episodes and not needs.estimator:
        raise ConfigError(f"estimator.seed_episodes is set, but {config.algorithm.name} has no history here; unset it")
    return needs


def resolved(config: Config) -> Config:
    """The config with the estimator's `auto` keys filled in for its algorithm. With no estimator, no model is read."""
    needs = algorithm_needs(config)
    estimator = config.estimator.resolved(for_values=needs.prior)
    if not needs.estimator:
        estimator = estimator.model_copy(update={"features": "words"})
    if needs.critic and estimator.features == "hidden":
        raise ConfigError(f"{config.algorithm.name} cannot use estimator.features=hidden. Use encoder or words")
    return config.model_copy(update={"estimator": estimator})


def _from_file(name: str) -> Any:
    if not names_a_function(name):
        raise ConfigError(
            f"algorithm.name: bad value {name!r}: use one of {', '.join(ALGORITHMS)}, "
            "or FILE.py:CLASS or FILE.py:FUNCTION"
        )
    found = load_attribute("algorithm.name", name)
    if inspect.isabstract(found):
        raise ConfigError(f"algorithm.name: {name} lacks the method advantages(self, batch)")
    return found
