"""How far predicted values can be trusted: a running test of them on batches that the snapshot had not seen."""

import numpy as np

from t2spo_ray.method.outcome import groups
from t2spo_ray.method.transitions import mean_among, numbered
from t2spo_ray.types import Episode, Floats, Metrics, episode_lengths

WINDOW = 128
"""The test looks at this many of the latest groups."""
STANDARD_ERRORS = 2.0
MIN_DEVIATION = 0.25
"""The deviation of a few groups can be small by chance."""
FULL_TRUST = 0.1
"""The correlation that must be shown, beyond doubt, for a trust of 1."""
ROUNDING = 1e-9


class Trust:
    """For each recent group, the correlation between predicted values and those that its own episodes showed.

    States are compared only with the group's other states at the same step index. So a predictor that knows just the
    task's difficulty or the step scores 0.
    """

    def __init__(self) -> None:
        self.correlations = np.empty(0)

    def record(self, episodes: list[Episode], predicted: Floats, observed: Floats) -> None:
        """Test a batch's predictions. A group whose observed values do not differ can show nothing, and is left out."""
        known = ~np.isnan(observed)
        lengths = episode_lengths(episodes)
        group = np.repeat(numbered(groups(episodes).tolist()), lengths)[known]
        step = np.concatenate([np.arange(length) for length in lengths])[known]
        peers = numbered(zip(group.tolist(), step.tolist(), strict=True))
        ours, theirs = (each[known] - mean_among(each[known], peers) for each in (predicted, observed))
        our_size, their_size = (np.sqrt(np.bincount(group, each**2)) for each in (ours, theirs))
        found = np.bincount(group, ours * theirs) / (our_size.clip(min=ROUNDING) * their_size.clip(min=ROUNDING))
        self.correlations = np.r_[self.correlations, found[their_size > ROUNDING]][-WINDOW:]

    @property
    def level(self) -> float:
        """From 0 to 1. It is 0 until the mean correlation is clearly above 0."""
        count = len(self.correlations)
        if not count:
            return 0.0
        doubt = STANDARD_ERRORS * max(self.correlations.std(), MIN_DEVIATION) / np.sqrt(count)
        return float(np.clip((self.correlations.mean() - doubt) / FULL_TRUST, 0, 1))

    def report(self) -> Metrics:
        """The metrics `trust` and `correlation`, and the number of groups that they rest on."""
        found = {"trust": self.level, "correlation_groups": len(self.correlations)}
        return found | ({"correlation": float(self.correlations.mean())} if len(self.correlations) else {})
