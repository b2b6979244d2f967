"""An algorithm of your own: `t2spo train quickstart algorithm.name=examples/centred_credit.py:advantage`."""

import numpy as np
from t2spo_ray.advantage import outcome_advantage
from t2spo_ray.episode import Episode, Floats

from t2spo_ray.config import AlgorithmConfig


def advantage(episodes: list[Episode], credit: Floats, config: AlgorithmConfig) -> Floats:
    """T2SPO, less the mean credit of the group's steps from the same state: what any action there would have got."""
    states = [repr((episode.assignment.group, step.state)) for episode in episodes for step in episode.steps]
    _, state = np.unique(states, return_inverse=True)
    return outcome_advantage(episodes, config) + credit - (np.bincount(state, credit) / np.bincount(state))[state]
