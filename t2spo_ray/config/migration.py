"""Brings the config that an earlier release stored up to today's keys."""

from functools import reduce

from t2spo_ray.config.schema import Tree

REMOVED = (
    "algorithm.options.prior_gamma",
    "credit.eps",
    "credit.noise_floor",
    "estimator.counters",
    "estimator.encoder_cache",
    "estimator.max_distance",
    "learner.early_reference",
    "learner.max_skips",
    "run.stop_seconds",
    "wandb.timeout",
)
"""Keys that stored configs may have, and that no longer exist."""


def migrated(stored: Tree) -> Tree:
    """A stored config's settings, changed in place to what they are today."""
    for key in REMOVED:
        *sections, name = key.split(".")
        reduce(lambda tree, section: tree.get(section, {}), sections, stored).pop(name, None)
    if stored.get("credit", {}).get("gate_by") == "spread":
        stored["credit"]["gate_by"] = "skill"
    return stored
