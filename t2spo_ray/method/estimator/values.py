"""The estimator behind `t2spo-gae` and `t2spo-graph`: it predicts state values, and tests how far they hold."""

from dataclasses import replace

import numpy as np

from t2spo_ray.errors import ModelError
from t2spo_ray.method.estimator.base import Estimator
from t2spo_ray.method.outcome import differ, next_values
from t2spo_ray.types import Episode, Estimates, Floats, Prior

DECAY = 0.9
"""In the test of the predictions, a round counts this much less with each later one."""
FULL_SKILL = 0.05
"""The skill that earns a trust of 1. Returns are mostly luck, so even a useful estimator explains little of them."""


class ValueEstimator(Estimator):
    """A history of returns, from successes and failures alike. It fills `Estimates.prior`.

    Its record has `scatter`, the decayed sums of products of predictions and returns, each less its round's mean.
    """

    def score(self, episodes: list[Episode], hidden: Floats | None = None) -> Estimates:
        rows = self._rows(episodes, hidden)
        estimates = Estimates.none(episodes)
        # Labels that lean on the predictions would agree with them, right or wrong. So the test is on these.
        labels = self._labels(episodes, estimates)
        known = ~np.isnan(labels)
        self.metrics = {}
        if snapshot := self.snapshot():
            predicted = snapshot.predict(rows)
            if not np.isfinite(predicted).all():
                raise ModelError("the estimator predicted values that are not finite. Check estimator.checkpoint")
            trust = self._test(predicted[known], labels[known])
            estimates = replace(estimates, prior=Prior(predicted, next_values(predicted, episodes), trust))
            labels = self._labels(episodes, estimates)
        self._admit(episodes, rows, labels)
        return estimates

    def _bounds(self) -> tuple[float, float] | None:
        labels = self.history.labels
        return (labels.min(), labels.max()) if differ(labels) else None

    def _test(self, predicted: Floats, returns: Floats) -> float:
        """Add a round to the record, and return the trust: from 0 to 1.

        Skill is the share of a constant's squared error that the predictions avoid, at their best positive scale. The
        constant is each round's own mean. An older mean would lose to any lower prediction in a round of failures.
        """
        scatter = DECAY * self.record.get("scatter", np.zeros((2, 2)))
        if len(returns):
            scatter += len(returns) * np.cov(predicted, returns, bias=True)
        self.record = self.record | {"scatter": scatter}
        (of_predictions, shared), (_, of_returns) = scatter
        correlation = float(shared / np.sqrt(of_predictions) / np.sqrt(of_returns)) if shared else 0.0
        trust = min(max(correlation, 0.0) ** 2 / FULL_SKILL, 1.0)
        self.metrics |= {"correlation": correlation, "trust": trust}
        return trust
