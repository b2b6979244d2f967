"""The table of built-in algorithms, and the loading of a user's own."""

import inspect
import pkgutil
import runpy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from t2spo_ray.config import AlgorithmConfig, Config, split_file_name
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.algorithm import Algorithm, Needs
from t2spo_ray.types import Advantages, Batch, Episode, Floats

ALGORITHMS = {
    "t2spo": "t2spo_ray.method.grpo:T2SPO",
    "t2spo-gigpo": "t2spo_ray.method.gigpo:T2SPOGiGPO",
    "t2spo-ppo": "t2spo_ray.method.ppo:T2SPOPPO",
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
        self.config, self._function = config, function

    def advantages(self, batch: Batch) -> Advantages:
        return Advantages(self._function(batch.episodes, batch.estimates.credit, self.config))


def load_algorithm(config: AlgorithmConfig) -> Algorithm:
    """The algorithm that `config.name` names: a built-in one, or a class or function in a user's file."""
    found = pkgutil.resolve_name(ALGORITHMS[config.name]) if config.name in ALGORITHMS else _from_file(config.name)
    return (
        found(config) if isinstance(found, type) and issubclass(found, Algorithm) else FunctionAlgorithm(config, found)
    )


def algorithm_needs(config: Config) -> Needs:
    """What a run's algorithm needs. A function cannot declare that, so `credit.weight=0` spares it the estimator."""
    algorithm = load_algorithm(config.algorithm)
    return Needs() if isinstance(algorithm, FunctionAlgorithm) and not config.credit.weight else algorithm.needs


def require_history_for_seeds(config: Config) -> None:
    """Refuse `estimator.seed_episodes` where nothing would read them."""
    if config.estimator.seed_episodes and not algorithm_needs(config).estimator:
        raise ConfigError(f"estimator.seed_episodes is set, but {config.algorithm.name} has no history here; unset it")


def checked_advantages(algorithm: Algorithm, batch: Batch) -> Advantages:
    """The algorithm's result for the batch, as floats of the right shape."""
    name, result = algorithm.config.name, algorithm.advantages(batch)
    if not isinstance(result, Advantages):
        raise ConfigError(f"{name}: `advantages` must return t2spo_ray.Advantages, not {type(result).__name__}")
    if algorithm.needs.critic and result.value_targets is None:
        raise ConfigError(f"{name} needs a critic, so its Advantages must have value_targets")
    try:
        metrics = {key: float(value) for key, value in result.metrics.items()}
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name} gave a metric that is no number: {error}") from error
    credit = None if result.credit is None else one_for_each_step(result.credit, batch, f"{name}'s credit")
    return replace(result, credit=credit, per_step=one_for_each_step(result.per_step, batch, name), metrics=metrics)


def one_for_each_step(values: Floats, batch: Batch, origin: str) -> Floats:
    """The values as an array of floats. Any other length than the batch's is refused, naming their `origin`."""
    if (array := np.asarray(values, float)).shape != (len(batch.steps),):
        raise ConfigError(f"{origin} must give one number for each of {len(batch.steps)} steps, not {array.shape}")
    return array


def _from_file(name: str) -> Any:
    file, attribute = split_file_name(name)
    try:
        found = runpy.run_path(file).get(attribute)
    except Exception as error:
        raise ConfigError(f"algorithm.name: cannot load {file}: {error!r}") from error
    if not callable(found):
        raise ConfigError(
            f"algorithm.name: {file} has no function {attribute}(episodes, credit, config), "
            "and no subclass of t2spo_ray.Algorithm by that name"
        )
    if inspect.isabstract(found):
        raise ConfigError(f"algorithm.name: {attribute} in {file} lacks the method advantages(self, batch)")
    return found
