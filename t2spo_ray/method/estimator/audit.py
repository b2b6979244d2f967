"""The estimator's error on new rows. A row is scored before it is admitted, so the test is out of sample."""

import numpy as np

from t2spo_ray.method.estimator.features import STEP
from t2spo_ray.method.estimator.history import History
from t2spo_ray.types import Floats, Metrics

WINDOW = 512
"""Skill is measured on this many of the latest labels, since a round may have few."""
PREDICTORS = ("error", "error_constant", "error_step_only")
NO_ERRORS = np.empty((0, len(PREDICTORS)))


def baselines(history: History, features: Floats) -> tuple[Floats, Floats]:
    """Two simple predictions for each row: the median label, and the median label at the nearest step index.

    Medians, since no constant has a lower absolute error.
    """
    steps = history.features[:, STEP]
    seen = np.unique(steps)
    medians = np.array([np.median(history.labels[steps == step]) for step in seen])
    nearest = np.abs(features[:, STEP, None] - seen).argmin(axis=1)
    return np.full(len(features), np.median(history.labels)), medians[nearest]


def audited(
    record: Floats, history: History, rows: Floats, predicted: Floats, labels: Floats
) -> tuple[Floats, Metrics]:
    """The record of the latest absolute errors, with those on rows that the history does not hold yet; and metrics.

    `skill = 1 - error / error_step_only`: 1 is perfect, and 0 is no better than the step index.
    """
    errors = np.abs(np.column_stack([predicted, *baselines(history, rows)]) - labels[:, None])
    errors = errors[np.isfinite(predicted)]
    record = np.concatenate([record, errors])[-max(WINDOW, len(errors)) :]
    metrics = dict(zip(PREDICTORS, errors.mean(axis=0).tolist(), strict=True)) if len(errors) else {}
    if len(record):
        ours, _, step_only = record.sum(axis=0)
        metrics |= {"skill": float(1 - ours / step_only) if step_only else 0.0, "skill_labels": len(record)}
    return record, metrics
