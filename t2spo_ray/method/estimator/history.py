"""The history: the labelled states that the estimator is prompted with."""

import numpy as np

from t2spo_ray.types import Episode, Floats, episode_lengths


def steps_to_success(episodes: list[Episode]) -> Floats:
    """T2SPO's label for each step: `T - t` in a successful episode of `T` steps, and NaN in any other."""
    return np.array(
        [left if each.success else np.nan for each in episodes for left in range(len(each.steps), 0, -1)], float
    )


class History:
    """Rows of features with their labels: first in, first out, and at most `capacity` of them."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.features: Floats = np.empty((0, 0))
        self.labels: Floats = np.empty(0)

    def __len__(self) -> int:
        return len(self.labels)

    def admit(self, episodes: list[Episode], features: Floats, labels: Floats | None = None) -> int:
        """Add the steps whose label is not NaN, and return their number. The default labels are `steps_to_success`."""
        steps = sum(episode_lengths(episodes))
        if len(features) != steps:
            raise ValueError(f"{len(features)} rows of features for {steps} steps")
        if any(episode.assignment.held_out for episode in episodes):
            raise ValueError("evaluation episodes may not enter the history")
        labels = steps_to_success(episodes) if labels is None else labels
        labelled = ~np.isnan(labels)
        rows = features[labelled]
        if not len(rows):
            return 0
        if not (np.isfinite(rows).all() and np.isfinite(labels[labelled]).all()):
            raise ValueError("features or labels that are not finite may not enter the history")
        self.features = np.concatenate([self.features, rows] if len(self) else [rows])[-self._capacity :]
        self.labels = np.concatenate([self.labels, labels[labelled]])[-self._capacity :]
        return len(rows)
