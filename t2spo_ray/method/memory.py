"""The stage of a round that gives credit: it runs an algorithm and its estimator, and keeps their state."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from t2spo_ray.config import Config
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.algorithm import Algorithm, one_for_each_step
from t2spo_ray.method.distill import with_teacher
from t2spo_ray.method.estimator.values import ValueEstimator
from t2spo_ray.method.registry import algorithm_needs, load_algorithm, resolved
from t2spo_ray.method.scaling import OnScaledRewards
from t2spo_ray.method.t2spo import DistanceEstimator
from t2spo_ray.types import Advantages, Batch, Episode, Estimates, Metrics, Readings

BY_STEP = ("per_step", "value_targets", "credit", "state_values", "action_values", "gae", "gae_decay")
"""The fields of `Advantages` that have a number for each step."""
OWN_STATE = "algorithm-state"
"""The subfolder for `Algorithm.save`."""


class Memory:
    """The algorithm that a config names, with the estimator that it needs."""

    def __init__(self, config: Config, device: str = "cpu") -> None:
        algorithm = self.algorithm = load_algorithm(config.algorithm)
        self._teacher = config.teacher
        needs = algorithm_needs(config)
        settings = resolved(config).estimator
        if needs.prior:
            algorithm.estimator = ValueEstimator(settings, algorithm.history_labels, device)
        elif needs.estimator:
            algorithm.estimator = DistanceEstimator(settings, config.credit, algorithm.history_labels, device)
        self.estimator = algorithm.estimator
        self._success_keys = _keys_that_need_success(config, algorithm)
        _ = algorithm._attributes  # which notes their values at the start

    def credit(self, episodes: list[Episode], readings: Readings) -> tuple[Advantages, Estimates, Metrics]:
        """A round's advantages, the estimates to store with them, and the metrics.

        The estimator predicts from its frozen snapshot, and only then adds the episodes to its history.
        """
        for episode in episodes if self._success_keys else ():
            if episode.score and not episode.states_success:
                raise ConfigError(
                    f"{self._success_keys[0]} needs successes, and the task {episode.assignment.task!r:.80} gives only "
                    "rewards. Set env.success_threshold; or say whether each episode succeeded, also when it did not, "
                    "with a bool, an envs.Outcome or Observation.success; or change that setting"
                )
        estimator = self.estimator
        estimates = estimator.score(episodes, readings.get("hidden")) if estimator else Estimates.none(episodes)
        batch = Batch(episodes, estimates, readings)
        advantages = _checked(self.algorithm, batch)
        if advantages.credit is not None:
            note = np.where(advantages.credit == 0, advantages.no_credit, "")
            estimates = replace(estimates, credit=advantages.credit, mask=advantages.credit != 0, note=note)
        metrics = {f"algorithm/{key}": value for key, value in advantages.metrics.items() if np.isfinite(value)}
        if self.estimator:
            metrics |= {f"estimator/{key}": value for key, value in self.estimator.metrics.items()}
        if self._teacher.name:
            advantages, of_teacher = with_teacher(advantages, batch, self._teacher)
            metrics |= of_teacher
        return advantages, estimates, metrics

    def save(self, folder: Path) -> None:
        """Write all that later rounds depend on."""
        if self.estimator:
            self.estimator.save(folder)
        (folder / OWN_STATE).mkdir()
        self.algorithm.save(folder / OWN_STATE)

    def restore(self, folder: Path) -> None:
        """Read what `save` wrote, in any release."""
        if self.estimator:
            self.estimator.restore(folder, scaled=isinstance(self.algorithm, OnScaledRewards))
        if any((folder / OWN_STATE).glob("*")):
            self.algorithm.restore(folder / OWN_STATE)

    def rollback_point(self) -> Callable[[], None]:
        """A function that puts the algorithm and its estimator back to their present state."""
        history = self.estimator and (self.estimator.history, self.estimator.record)
        saved = TemporaryDirectory()
        self.algorithm.save(Path(saved.name))

        def roll_back() -> None:
            if self.estimator and history:
                self.estimator.reset_to(*history)
            self.algorithm.restore(Path(saved.name))

        return roll_back


def require_no_learner(config: Config) -> None:
    """Refuse an algorithm that needs a model's passes, where there is no learner to make them."""
    if config.teacher.name:
        raise ConfigError("only `t2spo train` can run a teacher. Remove teacher.name")
    needs = load_algorithm(config.algorithm).needs
    if needs.critic or needs.readings:
        wanted = "a critic" if needs.critic else f"the reading {needs.readings[0]}"
        raise ConfigError(f"{config.algorithm.name} needs {wanted}, which only `t2spo train` has. Choose another")


def _keys_that_need_success(config: Config, algorithm: Algorithm) -> list[str]:
    """The settings, as `key=value`, that learn nothing from rewards alone."""
    has_own_labels = type(algorithm).history_labels is not Algorithm.history_labels
    found = {
        f"algorithm.name={config.algorithm.name}": bool(algorithm.estimator) and not has_own_labels,
        "algorithm.feedback=success": config.algorithm.feedback == "success",
        "rollout.task_choice=unsolved": config.rollout.task_choice == "unsolved",
    }
    return [*filter(found.get, found)]


def _checked(algorithm: Algorithm, batch: Batch) -> Advantages:
    """The algorithm's result for the batch, as floats of the right shape."""
    name = algorithm.config.name
    result = algorithm.advantages(batch)
    if not isinstance(result, Advantages):
        raise ConfigError(f"{name}: `advantages` must return t2spo_ray.Advantages, not {type(result).__name__}")
    if algorithm.needs.critic and (result.value_targets is None or result.per_token is not None):
        raise ConfigError(f"{name} needs a critic, so its Advantages must have value_targets, and no per_token")
    try:
        metrics = {key: float(value) for key, value in result.metrics.items()}
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name} gave a metric that is no number: {error}") from error
    given = [field for field in BY_STEP if field == "per_step" or getattr(result, field) is not None]
    arrays: dict[str, Any] = {
        field: one_for_each_step(getattr(result, field), batch, f"{name}'s {field}") for field in given
    }
    arrays["terms"] = {key: one_for_each_step(each, batch, f"{name}'s {key}") for key, each in result.terms.items()}
    if result.per_token is not None:
        arrays["per_token"] = [np.asarray(each, np.float32) for each in result.per_token]
        if [each.shape for each in arrays["per_token"]] != [step.reply.ids.shape for step in batch.steps]:
            raise ConfigError(f"{name}'s per_token must have an array for each step, as long as its reply.ids")
    return replace(result, metrics=metrics, **arrays)
