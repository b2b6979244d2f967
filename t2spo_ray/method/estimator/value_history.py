"""The history of state values: each distinct row once, with a running mean of its labels."""

from dataclasses import dataclass, field

import numpy as np

from t2spo_ray.types import Floats

DECAY = 0.8
"""A label's weight shrinks by this much each round, since a value belongs to the policy that played."""


@dataclass
class ValueHistory:
    """Rows of features with their mean labels. Repeats of a common state would crowd out the rare ones."""

    features: Floats = field(default_factory=lambda: np.empty((0, 0)))
    labels: Floats = field(default_factory=lambda: np.empty(0))
    weights: Floats = field(default_factory=lambda: np.empty(0))
    """The decayed number of labels behind each row."""

    def admit(self, features: Floats, labels: Floats, capacity: int) -> None:
        """Add a round's labelled rows. Past `capacity`, the rows with the least weight go."""
        if not (np.isfinite(features).all() and np.isfinite(labels).all()):
            raise ValueError("features or labels that are not finite may not enter the history")
        every = np.concatenate([self.features, features]) if len(self.labels) else features
        rows, place = np.unique(every, axis=0, return_inverse=True)
        each = np.r_[DECAY * self.weights, np.ones(len(labels))].clip(min=np.finfo(np.float32).tiny)
        weights = np.bincount(place, each).astype(np.float64, copy=False)
        means = np.bincount(place, each * np.r_[self.labels, labels]) / weights
        # Ties are broken at random: the order of `rows` would favour small features.
        kept = np.sort(np.lexsort((np.random.default_rng(0).random(len(rows)), -weights))[:capacity])
        self.features = rows[kept]
        self.labels = means[kept]
        self.weights = weights[kept]
