"""PPO, with GAE across turns."""

import numpy as np

from t2spo_ray.method.algorithm import Algorithm
from t2spo_ray.method.outcome import discounted_sums, next_values, penalties, standardized, step_rewards
from t2spo_ray.types import Advantages, Batch, Floats, Needs


class PPO(Algorithm):
    """GAE from a critic's values, standardized over the batch."""

    needs = Needs(critic=True)
    ignores = ("algorithm.normalize_over",)

    def advantages(self, batch: Batch) -> Advantages:
        ppo = self.config.ppo
        reward = self.shaping(batch) + self.config.success_reward * step_rewards(batch.episodes, self.config)
        action_values = reward + ppo.gamma * next_values(batch.values, batch.episodes, batch.bootstrap_values)
        gae = discounted_sums(action_values - batch.values, batch.episodes, ppo.gamma * ppo.lam)
        advantage = standardized(gae, gae)
        baseline = standardized(np.zeros(len(gae)), gae)
        return Advantages(
            advantage,
            value_targets=gae + batch.values,
            state_values=batch.values,
            action_values=action_values,
            terms={"subtracting the round's mean": baseline, "gae": advantage - baseline},
            gae=gae,
            gae_decay=np.full(len(gae), ppo.gamma * ppo.lam),
        )

    def shaping(self, batch: Batch) -> Floats:
        """What is added to each step's reward before GAE."""
        return -penalties(batch.episodes, self.config)
