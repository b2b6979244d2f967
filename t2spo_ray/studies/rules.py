"""Trains a stand-in for the language model with an algorithm, through the code that training uses."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from t2spo_ray.config import Config
from t2spo_ray.method.runner import AlgorithmRunner
from t2spo_ray.runs.schedule import evaluation_round, training_round
from t2spo_ray.types import Assignment, Episode, Floats


class Player(Protocol):
    """A policy with its environment and its optimizer."""

    def play(self, assignment: Assignment) -> Episode:
        """The assignment's episode."""

    def learn(self, advantage: Floats, lr: float) -> None:
        """Train on the training episodes that were played since the last call."""


def learning_curve(config: Config, player: Player, tasks: Sequence[str], held_out: Sequence[str]) -> dict[int, float]:
    """The held-out success at each evaluation, by the number of training episodes before it."""
    runner, curve, played = AlgorithmRunner(config), {}, 0
    for round in range(config.run.rounds + 1):
        if round:
            episodes = [*map(player.play, training_round(tasks, round, config))]
            player.learn(runner.advantages(episodes).per_step, config.learner.lr)
            played += len(episodes)
        if round % config.eval.every == 0 or round == config.run.rounds:
            tried = map(player.play, evaluation_round(held_out, round, config))
            curve[played] = float(np.mean([episode.success for episode in tried]))
    return curve
