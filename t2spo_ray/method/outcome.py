"""Outcome rewards, and the arithmetic that the algorithms share. Arrays by step run through a batch's episodes."""

import numpy as np

from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.types import Episode, Floats, by_episode, episode_lengths, last_steps

EPS = 1e-6
MIN_RELATIVE_DEVIATION = 1e-4
MIN_DEVIATION = 1e-3
"""A smaller deviation is taken for rounding, which standardizing would otherwise scale up to full size."""


def outcomes(episodes: list[Episode], config: AlgorithmConfig) -> Floats:
    """The outcome reward of each episode."""
    results = [episode.score if config.feedback == "score" else episode.success for episode in episodes]
    return config.success_reward * np.array(results, float)


def step_rewards(episodes: list[Episode], config: AlgorithmConfig) -> Floats:
    """The reward of each step, where a success is worth 1. An episode's add up to its success, or to its score."""
    rewards = np.zeros(sum(episode_lengths(episodes)))
    for episode, own in zip(episodes, by_episode(rewards, episodes), strict=True):
        if config.feedback == "score":
            own[:-1] = [step.reward for step in episode.steps[:-1]]
            own[-1] = episode.score - own[:-1].sum()
        else:
            own[-1] = episode.success
    return rewards


def penalties(episodes: list[Episode], config: AlgorithmConfig) -> Floats:
    """What each step loses for a malformed reply."""
    return config.malformed_penalty * np.array([step.malformed for each in episodes for step in each.steps], float)


def outcome_advantage(episodes: list[Episode], config: AlgorithmConfig) -> Floats:
    """GRPO's advantage for each step: its episode's outcome less its own penalty, standardized within its group."""
    lengths = episode_lengths(episodes)
    outcome = outcomes(episodes, config)
    group = groups(episodes)
    reward = np.repeat(outcome, lengths)
    penalty = penalties(episodes, config)
    advantage = np.zeros(len(reward))
    for index in np.unique(group):
        steps = np.repeat(group == index, lengths)
        if config.normalize_over == "steps":
            sample = reward[steps] - penalty[steps]
            advantage[steps] = standardized(sample, sample)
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
    sums = values.copy()
    for own in by_episode(sums, episodes):
        for index in reversed(range(len(own) - 1)):
            own[index] += discount * own[index + 1]
    return sums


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
