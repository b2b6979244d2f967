"""GRPO (arXiv 2402.03300)."""

from t2spo_ray.method.algorithm import Algorithm
from t2spo_ray.method.outcome import outcome_advantage
from t2spo_ray.types import Advantages, Batch


class GRPO(Algorithm):
    """Every step gets its episode's outcome, standardized within the group."""

    def advantages(self, batch: Batch) -> Advantages:
        return Advantages(outcome_advantage(batch.episodes, self.config))
