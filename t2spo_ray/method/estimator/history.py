"""The history: the labelled states that the estimator is prompted with."""

from dataclasses import dataclass, field, replace

import numpy as np

from t2spo_ray.method.transitions import Numbers, numbered
from t2spo_ray.types import Episode, Floats, episode_lengths


def steps_to_success(episodes: list[Episode]) -> Floats:
    """T2SPO's label for each step: `T - t` in a successful episode of `T` steps, and NaN in any other."""
    return np.array(
        [left if each.success else np.nan for each in episodes for left in range(len(each.steps), 0, -1)], float
    )


@dataclass(frozen=True)
class History:
    """Rows of features with their labels: first in, first out, and at most `capacity` of them."""

    capacity: int
    features: Floats = field(default_factory=lambda: np.empty((0, 0)))
    labels: Floats = field(default_factory=lambda: np.empty(0))
    groups: Numbers = field(default_factory=lambda: np.empty(0, np.int64))
    """The number of each row's group of episodes, counted over all rounds."""

    def __len__(self) -> int:
        return len(self.labels)

    def admit(self, episodes: list[Episode], features: Floats, labels: Floats | None = None) -> "History":
        """The history with the steps whose label is not NaN. The default labels are `steps_to_success`."""
        steps = sum(episode_lengths(episodes))
        if len(features) != steps:
            raise ValueError(f"{len(features)} rows of features for {steps} steps")
        if any(episode.assignment.held_out for episode in episodes):
            raise ValueError("evaluation episodes may not enter the history")
        labels = steps_to_success(episodes) if labels is None else labels
        labelled = np.flatnonzero(~np.isnan(labels))
        if not len(labelled):
            return self
        if not (np.isfinite(features).all(axis=1) & np.isfinite(labels))[labelled].all():
            raise ValueError("features or labels that are not finite may not enter the history")
        labelled = labelled[-self.capacity :]  # which spares a large batch a copy
        rows = features[labelled]
        groups = numbered((each.assignment.round, each.assignment.group) for each in episodes for _ in each.steps)
        return History(
            self.capacity,
            np.concatenate([self.features, rows], dtype=rows.dtype) if len(self) else rows,
            np.concatenate([self.labels, labels[labelled]]),
            np.concatenate([self.groups, groups[labelled] + self.groups.max(initial=-1) + 1]),
        ).trimmed()

    def trimmed(self) -> "History":
        """The history without its oldest rows past the capacity."""
        kept = slice(-self.capacity, None)
        return History(self.capacity, self.features[kept], self.labels[kept], self.groups[kept])

    def with_zeros(self, at: int, columns: int) -> "History":
        """The history with this many columns of zeros, before the column `at`."""
        return replace(self, features=np.insert(self.features, [at] * columns, 0, axis=1))
