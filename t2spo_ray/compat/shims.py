"""Released functions and members that today's code has no use for.

This module is loaded while the config is, so each function imports what it needs itself.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from t2spo_ray.types import Batch, Episode, Estimates, Flags, Floats

if TYPE_CHECKING:
    from actors.workers import Job
    from t2spo_ray.config import AlgorithmConfig, Config, Resources
    from t2spo_ray.method.estimator.encoder import Encoder

ALGORITHMS = ("t2spo", "t2spo-gigpo", "t2spo-ppo", "grpo", "gigpo", "ppo", "rloo")

Algorithm = Callable[[list[Episode], Floats, "AlgorithmConfig"], Floats]


def _as_function(name: str) -> Algorithm:
    def advantage(episodes: list[Episode], credit: Floats, config: AlgorithmConfig) -> Floats:
        from t2spo_ray.method import registry

        algorithm = registry.load_algorithm(config.model_copy(update={"name": name}))
        batch = Batch(episodes, replace(Estimates.none(episodes), credit=credit))
        return registry.checked_advantages(algorithm, batch).per_step

    return advantage


grpo, gigpo, rloo = map(_as_function, ("grpo", "gigpo", "rloo"))
CRITIC_FREE = {"t2spo": grpo, "grpo": grpo, "t2spo-gigpo": gigpo, "gigpo": gigpo, "rloo": rloo}


def load_algorithm(name: str) -> Algorithm:
    """An algorithm without a critic, as a function `(episodes, credit, config)`."""
    from t2spo_ray.config import AlgorithmConfig
    from t2spo_ray.method import registry

    if name in CRITIC_FREE:
        return CRITIC_FREE[name]
    algorithm = registry.load_algorithm(AlgorithmConfig(name=name))

    def advantage(episodes: list[Episode], credit: Floats, config: AlgorithmConfig) -> Floats:
        algorithm.config = config.model_copy(update={"name": name})
        batch = Batch(episodes, replace(Estimates.none(episodes), credit=credit))
        return registry.checked_advantages(algorithm, batch).per_step

    return advantage


def steps_left(episodes: list[Episode]) -> tuple[Flags, Floats]:
    """Which steps belong to successes, and the labels of those."""
    from t2spo_ray.method.estimator.history import steps_to_success

    won = ~np.isnan(labels := steps_to_success(episodes))
    return won, labels[won]


def features(self: Encoder, episodes: list[Episode]) -> Floats:
    """A row for each pre-action state."""
    from t2spo_ray.method.estimator.features import pre_action_states

    return self.rows(pre_action_states(episodes))


def cut_off_features(self: Encoder, episodes: list[Episode]) -> Floats:
    """A row for the state after each episode that has a `cut_off`."""
    from t2spo_ray.method.estimator.features import cut_off_states

    return self.rows(cut_off_states(episodes))


def _has_critic(config: AlgorithmConfig) -> bool:
    from t2spo_ray.method import registry

    return registry.load_algorithm(config).needs.critic


def _has_credit(config: Config) -> bool:
    from t2spo_ray.method import registry

    return registry.algorithm_needs(config).estimator


has_critic, has_credit = property(_has_critic), property(_has_credit)


def spawn(self: Job, shell: type, needs: Resources, peers: int = 1, **options: object) -> Any:
    """A new Ray actor of the class `shell`."""
    from actors.backends.ray import cluster

    return cluster.spawn(self, shell, needs, peers, **options)


def build(self: Job, shell: type, needs: Resources) -> Any:
    """An actor of the class `shell`, as a plain object in this process."""
    return shell(self, needs, self.config.learner.threads)
