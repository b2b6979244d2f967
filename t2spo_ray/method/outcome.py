"""Outcome rewards, and the arithmetic that the algorithms share. Arrays by step run through a batch's episodes."""

import numpy as np

from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.types import Episode, Floats, by_episode, episode_lengths, last_steps, steps_of

EPS = 1e-6
MIN_DEVIATION = 1e-3
MIN_RELATIVE_DEVIATION = 1e-4
"""A smaller deviation is taken for rounding, which standardizing would otherwise scale up to full size."""
ROUNDING = 1e-7
"""Rewards that are all smaller than this are taken for float32 rounding errors, and are not scaled up."""


def outcomes(episodes: list[Episode], config: AlgorithmConfig) -> Floats:
    """The outcome reward of each episode."""
    return config.success_reward * episode_returns(episodes, config)


def episode_returns(episodes: list[Episode], config: AlgorithmConfig) -> Floats:
    """Each episode's score, or its success with `algorithm.feedback=success`.

    An episode that ended in an error gets the lowest score of its group, or a policy could escape negative rewards by
    crashing its environment.
    """
    if config.feedback == "success":
        return np.array([episode.success for episode in episodes], float)
    returns = np.array([episode.score for episode in episodes], float)
    for members in group_members(groups(episodes)):
        returns[[at for at in members if episodes[at].error]] = returns[members].min()
    return returns


def step_rewards(episodes: list[Episode], config: AlgorithmConfig) -> Floats:
    """The reward of each step. An episode's add up to its entry in `episode_returns`."""
    rewards = np.array([step.reward * (config.feedback == "score") for step in steps_of(episodes)], float)
    for own, total in zip(by_episode(rewards, episodes), episode_returns(episodes, config), strict=True):
        own[-1] = total - own[:-1].sum()
    return rewards


def penalties(episodes: list[Episode], config: AlgorithmConfig) -> Floats:
    """What each step loses for a malformed reply."""
    return config.malformed_penalty * np.array([step.malformed for each in episodes for step in each.steps], float)


def outcome_advantage(episodes: list[Episode], config: AlgorithmConfig) -> Floats:
    """GRPO's advantage for each step: `(outcome - penalty - mean) / std`, with the mean and std of its group."""
    lengths = episode_lengths(episodes)
    outcome = outcomes(episodes, config)
    outcome = outcome / small_unit(outcome)
    group = groups(episodes)
    reward = np.repeat(outcome, lengths)
    penalty = penalties(episodes, config)
    advantage = np.zeros(len(reward))
    for members, steps in zip(group_members(group), group_members(np.repeat(group, lengths)), strict=True):
        if config.normalize_over == "steps":
            sample = reward[steps] - penalty[steps]
            advantage[steps] = standardized(sample, sample)
        else:
            # The penalty is no part of the deviation, so a small deviation must not multiply it.
            sample = outcome[members]
            advantage[steps] = standardized(reward[steps], sample) - penalty[steps] / max(_deviation(sample), 1)
    return advantage


def small_unit(rewards: Floats) -> float:
    """`min(max(abs(rewards)), 1)`. Dividing by it keeps tiny rewards above the floor on a group's std."""
    largest = np.abs(rewards).max(initial=0)
    return float(largest) if ROUNDING < largest < 1 else 1.0


def differ(values: Floats) -> bool:
    """Whether the values differ by more than rounding."""
    return bool(np.ptp(values) > ROUNDING * max(1, 10 * np.abs(values).max()))


def standardized(values: Floats, sample: Floats) -> Floats:
    """`(values - mean(sample)) / std(sample)`. If the sample is constant, they are only centred."""
    return (values - sample.mean()) / _deviation(sample) if np.ptp(sample) else values - sample[0]


def _deviation(sample: Floats) -> float:
    found = sample.std(ddof=1) if len(sample) > 1 else 0
    return max(found, MIN_DEVIATION, MIN_RELATIVE_DEVIATION * abs(sample.mean())) + EPS


def discounted_sums(values: Floats, episodes: list[Episode], discount: Floats | float) -> Floats:
    """`sum_t = value_t + discount_t * sum_{t+1}`, within each episode."""
    sums = values.copy()
    discounts = np.full(len(values), discount)
    for own, factors in zip(by_episode(sums, episodes), by_episode(discounts, episodes), strict=True):
        for index in reversed(range(len(own) - 1)):
            own[index] += factors[index] * own[index + 1]
    return sums


def running_sums(values: Floats, episodes: list[Episode]) -> Floats:
    """For each step, the sum of its episode's values up to and including its own."""
    return np.concatenate([each.cumsum() for each in by_episode(values, episodes)])


def next_values(
    values: Floats, episodes: list[Episode], after_cut_offs: Floats | float = 0.0, after_endings: float = 0.0
) -> Floats:
    """For each step, the value of the next one's state. An episode's last step gets one of the other arguments."""
    last = last_steps(episodes)
    after = np.roll(values, -1)
    after[last] = after_endings
    after[last[[episode.ending == "truncated" for episode in episodes]]] = after_cut_offs
    return after


def groups(episodes: list[Episode]) -> np.ndarray:
    """The number of each episode's group."""
    return np.array([episode.assignment.group for episode in episodes])


def group_members(group: np.ndarray) -> list[np.ndarray]:
    """For each distinct number in `group`, the indices that have it."""
    order = np.argsort(group, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(group[order])) + 1) if len(group) else []
