"""The table of built-in algorithms, and the loading of a user's own."""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from typing import Any

from t2spo_ray.config import AlgorithmConfig, Config, Resources, names_a_function
from t2spo_ray.config.parsing import fields
from t2spo_ray.errors import ConfigError
from t2spo_ray.method import distill
from t2spo_ray.method.algorithm import Algorithm
from t2spo_ray.packages import load_attribute
from t2spo_ray.types import Advantages, Batch, Episode, Floats, Needs

ALGORITHMS = {
    "t2spo-gae": "t2spo_ray.method.gae:T2SPOGAE",
    "t2spo": "t2spo_ray.method.t2spo:T2SPO",
    "t2spo-ppo": "t2spo_ray.method.t2spo:T2SPOPPO",
    "t2spo-graph": "t2spo_ray.method.graph:T2SPOGraph",
    "graph": "t2spo_ray.method.graph:Graph",
    "grpo": "t2spo_ray.method.grpo:GRPO",
    "gigpo": "t2spo_ray.method.gigpo:GiGPO",
    "ppo": "t2spo_ray.method.ppo:PPO",
    "rloo": "t2spo_ray.method.rloo:RLOO",
    "distill": "t2spo_ray.method.distill:Distill",
}
"""The class behind each value of `algorithm.name`."""
HARDWARE = [f"estimator.{name}" for name in Resources.model_fields]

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
    """What a run's algorithm needs, with the readings for its estimator, critic, teacher and KL term among them."""
    algorithm = load_algorithm(config.algorithm)
    # A function cannot declare its needs, so `credit.weight=0` spares it the estimator.
    needs = Needs() if isinstance(algorithm, FunctionAlgorithm) and not config.credit.weight else algorithm.needs
    if isinstance(needs.readings, str):
        raise ConfigError(f"{config.algorithm.name}: Needs.readings must be a list of names, as [{needs.readings!r}]")
    has_estimator = needs.estimator or needs.prior
    hidden = has_estimator and config.estimator.resolved(for_values=needs.prior).features == "hidden"
    if needs.critic and hidden:
        raise ConfigError(f"{config.algorithm.name} cannot use estimator.features=hidden. Use encoder or words")
    implied = {"reference": config.algorithm.kl > 0, "hidden": hidden, "critic": needs.critic}
    implied |= dict.fromkeys(distill.READINGS, bool(config.teacher.name))
    if "teacher" in needs.readings and not config.teacher.name:
        raise ConfigError(f"algorithm.name={config.algorithm.name} needs a teacher. Set teacher.name")
    readings = dict.fromkeys([*needs.readings, *filter(implied.get, implied)])
    return replace(needs, estimator=has_estimator, readings=tuple(readings))


def resolved(config: Config) -> Config:
    """The config with the estimator's `auto` keys filled in, if its algorithm has one."""
    needs = algorithm_needs(config)
    if not needs.estimator:
        return config
    return config.model_copy(update={"estimator": config.estimator.resolved(for_values=needs.prior)})


def ignored_keys(config: Config) -> dict[str, str]:
    """The keys that the user set and that the algorithm would not read, each with what to do instead."""
    algorithm = load_algorithm(config.algorithm)
    needs = algorithm_needs(config)
    options = ", ".join(f"algorithm.options.{name}" for name in algorithm.Options.model_fields)
    remove = f"Remove it. Its own options are {options}" if options else "Remove it"
    unread = dict.fromkeys(algorithm.ignores, remove)
    if config.algorithm.name in ALGORITHMS:  # a user's algorithm is given these sections, and may read them
        unread |= {f"algorithm.{name}": remove for name in ("gigpo", "ppo") if name not in config.algorithm.name}
    if not isinstance(algorithm, FunctionAlgorithm) and (needs.prior or not needs.estimator):
        unread["credit"] = remove
    if not config.teacher.name and "teacher.name" not in config.origin.deliberate:
        unread["teacher"] = "Set teacher.name too"
    if needs.critic:
        unread["algorithm.loss_mean"] = "Remove it. With a critic, every step weighs the same"
    if needs.estimator:
        unread |= {key: f"Set {other} too" for key, other in resolved(config).estimator.ignored_keys().items()}
    else:
        unread |= {key: remove for key in fields(Config) if key.startswith("estimator.") and key not in HARDWARE}
    chosen = sorted(config.origin.deliberate - _copied_defaults(config))
    return {key: remedy for key in chosen for start, remedy in unread.items() if f"{key}.".startswith(f"{start}.")}


def refuse_ignored_keys(config: Config) -> None:
    """Refuse a key that the user set and that the algorithm would not read."""
    for key, remedy in ignored_keys(config).items():
        raise ConfigError(f"{key} would have no effect with algorithm.name={config.algorithm.name}. {remedy}")


def _copied_defaults(config: Config) -> set[str]:
    """The keys at their defaults, if the settings are a copy of a whole config. Nobody chose those."""
    keys = [key for key in fields(Config) if key.startswith(("credit.", "algorithm.", "estimator.", "teacher."))]
    is_copy = config.origin.deliberate >= {key for key in keys if key.startswith(("credit.", "algorithm.ppo."))}
    return {key for key in keys if is_copy and attrgetter(key)(config) == attrgetter(key)(Config())}


def _from_file(name: str) -> Any:
    if name == "t2spo-gigpo":
        raise ConfigError(
            "t2spo-gigpo is no longer built in. Use algorithm.name=examples/t2spo_gigpo.py:T2SPOGiGPO, and on a "
            "resume add run.accept_changes=[algorithm.name]"
        )
    if not names_a_function(name):
        raise ConfigError(
            f"algorithm.name: bad value {name!r}: use one of {', '.join(ALGORITHMS)}, "
            "or FILE.py:CLASS or FILE.py:FUNCTION"
        )
    found = load_attribute("algorithm.name", name)
    if inspect.isabstract(found):
        raise ConfigError(f"algorithm.name: {name} lacks the method advantages(self, batch)")
    return found
