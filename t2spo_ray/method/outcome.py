"""Outcome rewards, and the arithmetic that the algorithms share. Arrays by step run through a batch's episodes."""

import numpy as np

from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.types import Episode, Floats, episode_lengths

EPS = 1e-6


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
    reward = np.repeat(outcome, lengths) - penalties(episodes, config)
    advantage = np.zeros(len(reward))
    for index in np.unique(group):
        steps = np.repeat(group == index, lengths)
        sample = outcome[group == index] if config.normalize_over == "episodes" else reward[steps]
        advantage[steps] = standardized(reward[steps], sample)
    return advantage


def standardized(values: Floats, sample: Floats) -> Floats:
    """The values less the sample's mean, over its standard deviation.

    A sample with no deviation only shifts them: dividing by EPS would turn a penalty of 0.1 into 100,000.
    """
    return (values - sample.mean()) / (sample.std(ddof=1) + EPS) if np.ptp(sample) else values - sample[0]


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
