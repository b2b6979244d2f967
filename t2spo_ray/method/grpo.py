"""GRPO, and T2SPO on top of it."""

from t2spo_ray.method.algorithm import Algorithm, Needs
from t2spo_ray.method.outcome import outcome_advantage
from t2spo_ray.types import Advantages, Batch


class GRPO(Algorithm):
    """Every step gets its episode's outcome, standardized within the group. Without an estimator, credit is 0."""

    def advantages(self, batch: Batch) -> Advantages:
        return Advantages(outcome_advantage(batch.episodes, self.config) + batch.estimates.credit)


class T2SPO(GRPO):
    """GRPO plus step credit (arXiv 2610.00388), whose formula is in `credit.py`."""

    needs = Needs(estimator=True)
