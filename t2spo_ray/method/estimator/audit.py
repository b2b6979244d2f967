"""The estimator's error on new rows. A row is scored before it is admitted, so the test is out of sample."""

import numpy as np

from t2spo_ray.method.estimator.features import STEP
from t2spo_ray.method.estimator.history import History
from t2spo_ray.types import Floats

WINDOW = 512
"""Skill is measured on this many of the latest labels, since a round may have few."""
PREDICTORS = ("error", "error_constant", "error_step_only")


def baselines(history: History, features: Floats) -> tuple[Floats, Floats]:
    """Two simple predictions for each row: the median label, and the median label at the nearest step index.

    Medians, since no constant has a lower absolute error.
    """
    steps = history.features[:, STEP]
    seen = np.unique(steps)
    medians = np.array([np.median(history.labels[steps == step]) for step in seen])
    nearest = np.abs(features[:, STEP, None] - seen).argmin(axis=1)
    return np.full(len(features), np.median(history.labels)), medians[nearest]


class Audit:
    """The latest absolute errors of the estimator and of the baselines."""

    def __init__(self, errors: Floats | None = None) -> None:
        self.errors = np.empty((0, len(PREDICTORS))) if errors is None else errors

    def record(self, history: History, features: Floats, predicted: Floats, labels: Floats) -> dict[str, float]:
        """Note the errors on rows that the history does not hold yet, and return their means and the skill."""
        errors = np.abs(np.column_stack([predicted, *baselines(history, features)]) - labels[:, None])
        errors = errors[np.isfinite(predicted)]
        self.errors = np.concatenate([self.errors, errors])[-max(WINDOW, len(errors)) :]
        found = dict(zip(PREDICTORS, errors.mean(axis=0).tolist(), strict=True)) if len(errors) else {}
        return found | ({"skill": self.skill, "skill_labels": len(self.errors)} if len(self.errors) else {})

    @property
    def skill(self) -> float:
        """`1 - error / error_step_only`: 1 is perfect, and 0 is no better than the step index, or not yet known."""
        ours, _, step_only = self.errors.sum(axis=0)
        return float(1 - ours / step_only) if step_only else 0.0
