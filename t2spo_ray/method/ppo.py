"""PPO with GAE across turns, with and without T2SPO's credit."""

import numpy as np

from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.method.algorithm import Algorithm, Needs
from t2spo_ray.method.outcome import discounted_sums, penalties, standardized, step_rewards
from t2spo_ray.types import Advantages, Batch, Episode, Floats, episode_lengths


class PPO(Algorithm):
    """GAE from a critic's values, standardized over the batch."""

    needs = Needs(critic=True)

    def advantages(self, batch: Batch) -> Advantages:
        assert batch.values is not None and batch.bootstrap_values is not None
        advantage, targets = gae(
            batch.episodes, batch.estimates.credit, self.config, batch.values, batch.bootstrap_values
        )
        return Advantages(standardized(advantage, advantage), value_targets=targets)


class T2SPOPPO(PPO):
    """PPO with T2SPO's step credit added to the rewards, before GAE."""

    needs = Needs(estimator=True, critic=True)


def gae(
    episodes: list[Episode], credit: Floats, config: AlgorithmConfig, values: Floats, bootstrap_values: Floats
) -> tuple[Floats, Floats]:
    """The generalized advantage estimate of each step, and the critic's target there.

    `values` has an entry for each step, and `bootstrap_values` one for the state after each truncated episode.
    """
    last = np.cumsum(episode_lengths(episodes)) - 1
    reward, next_values = credit - penalties(episodes, config), np.roll(values, -1)
    reward += config.success_reward * step_rewards(episodes, config)
    next_values[last] = 0
    next_values[last[[episode.ending == "truncated" for episode in episodes]]] = bootstrap_values
    td_error = reward + config.ppo.gamma * next_values - values
    advantage = discounted_sums(td_error, episodes, config.ppo.gamma * config.ppo.lam)
    return advantage, advantage + values
