"""95% confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats


@dataclass(frozen=True)
class Estimate:
    """A value with its interval, formatted as `value [low, high]`."""

    value: float
    low: float | None = None
    high: float | None = None

    def clipped(self, least: float, most: float) -> "Estimate":
        """The estimate, with its interval cut to the values that are possible."""
        if self.low is None or self.high is None:
            return self
        return Estimate(self.value, max(self.low, least), min(self.high, most))

    def __format__(self, form: str) -> str:
        interval = "" if self.low is None else f" [{self.low:{form}}, {self.high:{form}}]"
        return f"{self.value:{form}}{interval}"


def over_seeds(values: Sequence[float] | np.ndarray) -> Estimate:
    """The mean, with Student's t interval. One value has no interval."""
    mean = float(np.mean(values))
    if len(values) < 2:
        return Estimate(mean)
    half = float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))
    return Estimate(mean, mean - half, mean + half)


def proportion(wins: int, tries: int) -> Estimate:
    """The share of wins, with Wilson's interval."""
    low, high = stats.binomtest(wins, tries).proportion_ci(method="wilson")
    return Estimate(wins / tries, float(low), float(high))
