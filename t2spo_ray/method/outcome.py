"""Outcome rewards, and the arithmetic that the algorithms share. Arrays by step run through a batch's episodes."""

import numpy as np

from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.types import Episode, Floats, episode_lengths

EPS = 1e-6
MIN_DEVIATION, MIN_RELATIVE_DEVIATION = 1e-3, 1e-4
"""A smaller deviation is taken for rounding, which standardizing would otherwise scale up to full size."""


def outcomes(episodes: list[Episode], config: AlgorithmConfig) -> Floats:
    """The outcome reward of each episode."""
    results = [episode.score if config.feedback == "score" else episode.success for episode in episodes]
    return config.success_reward * np.array(results, float)


def step_rewards(episodes: list[Episode], config: AlgorithmConfig) -> Floats:
    """The reward of each step, where a success is worth 1. An episode's add up to its success, or to its score."""
    parts = [np.zeros(0)]
    for episode in episodes:
        by_score = config.feedback == "score"
        parts.append(rewards := np.array([step.reward if by_score else 0 for step in episode.steps], float))
        rewards[-1] = episode.score - rewards[:-1].sum() if by_score else episode.success
    return np.concatenate(parts)


def penalties(episodes: list[Episode], config: AlgorithmConfig) -> Floats:
    """What each step loses for a malformed reply."""
    return config.malformed_penalty * np.array([step.malformed for each in episodes for step in each.steps], float)


def outcome_advantage(episodes: list[Episode], config: AlgorithmConfig) -> Floats:
    """GRPO's advantage for each step: its episode's outcome less its own penalty, standardized within its group."""
    lengths, outcome, group = episode_lengths(episodes), outcomes(episodes, config), groups(episodes)
    reward, penalty = np.repeat(outcome, lengths), penalties(episodes, config)
    advantage = np.zeros(len(reward))
    for index in np.unique(group):
        steps = np.repeat(group == index, lengths)
        if config.normalize_over == "steps":
            advantage[steps] = standardized(sample := reward[steps] - penalty[steps], sample)
        else:
            # The penalty is no part of the deviation, so a small deviation must not multiply it.
            sample = outcome[group == index]
            advantage[steps] = standardized(reward[steps], sample) - penalty[steps] / max(_deviation(sample), 1)
    return advantage


def standardized(values: Floats, sample: Floats) -> Floats:
    """The values less the sample's mean, over its standard deviation. A sample with no deviation only shifts them."""
    return (values - sample.mean()) / _deviation(sample) if np.ptp(sample) else values - sample[0]


def _deviation(sample: Floats) -> float:
    found = sample.std(ddof=1) if len(sample) > 1 else 0
    return max(found, MIN_DEVIATION, MIN_RELATIVE_DEVIATION * abs(sample.mean())) + EPS


def discounted_sums(values: Floats, episodes: list[Episode], discount: float) -> Floats:
    """Each step's value plus the discounted values of the later steps in its episode."""
    sums, ends = values.copy(), {*np.cumsum(episode_lengths(episodes)).tolist()}
    for index in reversed(range(len(sums))):
        if index + 1 not in ends:
            sums[index] += discount * sums[index + 1]
    return sums


def groups(episodes: list[Episode]) -> np.ndarray:
    """The number of each episode's group."""
    return np.array([episode.assignment.group for episode in episodes])
