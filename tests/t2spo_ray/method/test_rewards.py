"""What is learned from by default."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from t2spo_ray import Trajectory, make_algorithm
from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.config.loading import load_config
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.outcome import episode_returns, outcome_advantage, step_rewards
from tests.helpers import episode


def scored(rewards, ending="failure", **fields):
    made = episode(len(rewards), ending)
    steps = [replace(step, reward=reward) for step, reward in zip(made.steps, rewards, strict=True)]
    return replace(made, steps=steps, score=sum(rewards), **fields)


@pytest.mark.parametrize("recipe", [None, "quickstart", "agent", "chat"])
def test_a_partial_reward_is_better_than_none(recipe):
    full, half, none = outcome_advantage(
        [scored([1], "success"), scored([0.5]), scored([0])], load_config(recipe).algorithm
    )
    assert full > half > none


@pytest.mark.parametrize("recipe", ["alfworld-1.5b", "alfworld-7b", "webshop-1.5b", "webshop-7b"])
def test_the_papers_recipes_pin_its_algorithm_and_its_feedback(recipe):
    algorithm = load_config(recipe).algorithm
    assert (algorithm.name, algorithm.feedback) == ("t2spo", "success")


def test_rewards_are_learned_from_as_they_were_given():
    batch = [scored([-0.1, -0.1, 0], "success"), scored([-0.1]), scored([0, 3], "success")]
    assert episode_returns(batch, AlgorithmConfig()) == pytest.approx([-0.2, -0.1, 3])
    assert step_rewards(batch, AlgorithmConfig()) == pytest.approx([-0.1, -0.1, 0, -0.1, 0, 3])


def test_a_crash_is_no_escape_from_negative_rewards():
    batch = [scored([-1, -1]), scored([-1, -3]), scored([0], error="Traceback")]
    assert episode_returns(batch, AlgorithmConfig()).tolist() == [-2, -4, -4]


@given(st.integers(-6, 8), st.integers(0, 99), st.sampled_from(["grpo", "gigpo"]))
def test_the_rewards_scale_does_not_change_the_advantages(power, seed, name):
    def advantages(scale):
        batch = [Trajectory("t", ["a", "b"], [f"{n}"], "failure", rewards=[scale * r]) for n, r in enumerate(rewards)]
        return np.concatenate(make_algorithm(name).advantages(batch))

    rewards = np.random.default_rng(seed).normal(size=4)
    assert advantages(10.0**power) == pytest.approx(advantages(1), abs=1e-3)


def test_make_algorithm_refuses_a_setting_of_the_loss():
    with pytest.raises(ConfigError, match=r"algorithm\.loss_mean .* no effect here"):
        make_algorithm("grpo", ["algorithm.loss_mean=episodes"])
