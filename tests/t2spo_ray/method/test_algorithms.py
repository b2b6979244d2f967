from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.config.loading import load_config
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.gigpo import anchor_advantage
from t2spo_ray.method.memory import Memory
from t2spo_ray.method.outcome import outcome_advantage
from t2spo_ray.method.registry import ALGORITHMS, algorithm_needs, load_algorithm
from t2spo_ray.method.t2spo import T2SPOPPO
from t2spo_ray.types import Batch, Estimates
from tests.commands import ROOT
from tests.helpers import T2SPO_GIGPO, episode

CLASS = f"{ROOT}/examples/step_cost.py:StepCost"


def advantages(name, episodes, credit, config):
    batch = Batch(episodes, replace(Estimates.none(episodes), credit=credit))
    return load_algorithm(config.model_copy(update={"name": name})).advantages(batch).per_step


def gae(episodes, credit, config, values, bootstrap_values):
    batch = Batch(
        episodes, replace(Estimates.none(episodes), credit=credit), {"critic": np.r_[values, bootstrap_values]}
    )
    targets = T2SPOPPO(config).advantages(batch).value_targets
    return targets - values, targets


def test_mean_and_deviation_are_over_episodes_not_steps():
    advantage = outcome_advantage([episode(1), episode(3, "truncated")], AlgorithmConfig())
    assert advantage == pytest.approx(np.array([5, -5, -5, -5]) / 50**0.5)


def test_verl_agents_statistics_over_steps_are_an_option():
    advantage = outcome_advantage([episode(1), episode(3, "failure")], AlgorithmConfig(normalize_over="steps"))
    assert advantage == pytest.approx([1.5, -0.5, -0.5, -0.5])


def test_groups_are_separate_and_equal_outcomes_give_zero():
    batch = [episode(1), episode(2, group=1), episode(1, "failure"), episode(1, group=1), episode(1, group=2)]
    assert outcome_advantage(batch, AlgorithmConfig()) == pytest.approx([0.5**0.5, 0, 0, -(0.5**0.5), 0, 0])


def test_a_malformed_reply_costs_that_step_alone_before_normalization():
    advantage = outcome_advantage([episode(2, malformed=[1]), episode(1, "failure")], AlgorithmConfig())
    assert advantage == pytest.approx(np.array([5, 4.9, -5]) / 50**0.5)


def test_a_penalty_stays_small_in_a_group_with_no_deviation():
    batch = [episode(2, "truncated", malformed=[0]), episode(1, "truncated")]
    assert outcome_advantage(batch, AlgorithmConfig()) == pytest.approx([-0.1, 0, 0])


def test_the_partial_score_is_feedback_unless_success_is_asked_for():
    batch = [replace(episode(1, "failure"), score=score) for score in (0.2, 0.6)]
    assert not outcome_advantage(batch, AlgorithmConfig(feedback="success")).any()
    assert advantages("rloo", batch, np.zeros(2), AlgorithmConfig()) == pytest.approx([-4, 4])


def test_rloo_by_hand():
    batch = [episode(2, malformed=[0]), episode(1, "failure"), episode(1, "truncated"), episode(1, group=1)]
    assert advantages("rloo", batch, np.zeros(5), AlgorithmConfig()) == pytest.approx([9.9, 10, -5, -5, 0])
    assert advantages("rloo", batch, np.zeros(5), AlgorithmConfig(malformed_penalty=0))[0] == 10


def test_gigpo_by_hand():
    """Returns at `a` are 2.5, 5 and 0; at `b`, 10 and 0. `c` is alone, and so is the other group's `a`."""
    batch = [episode(3, seen=[*"aabz"]), episode(3, "truncated", seen=[*"abcz"]), episode(1, group=1, seen=[*"az"])]
    config, credit = AlgorithmConfig(gigpo={"gamma": 0.5, "weight": 2}), np.arange(7.0)
    step, half = np.array([0, 1, 0.5**0.5, -1, -(0.5**0.5), 0, 0]), 0.5**0.5
    assert anchor_advantage(batch, config) == pytest.approx(step, abs=1e-5)
    outcome = np.repeat([half, -half, 0], [3, 3, 1])
    assert advantages(T2SPO_GIGPO, batch, credit, config) == pytest.approx(outcome + 2 * step + credit, abs=1e-5)
    plain = AlgorithmConfig(gigpo={"gamma": 0.5, "normalize": False})
    assert anchor_advantage(batch, plain) == pytest.approx([0, 2.5, 5, -2.5, -5, 0, 0])


def test_gae_by_hand():
    """Credit joins the reward first. Only the cut-off looks beyond its last step, at a value of 8.

    TD errors: 1 + 2 - 2 = 1 and 10 - 4 = 6; -0.1 + 0.5 - 3 = -2.6 and 2 + 4 - 1 = 5; 0 - 6
    """
    batch = [episode(2), episode(2, "truncated", malformed=[0]), episode(1, "failure")]
    config, values = AlgorithmConfig(ppo={"gamma": 0.5, "lam": 0.4}), np.array([2.0, 4, 3, 1, 6])
    advantage, targets = gae(batch, np.array([1.0, 0, 0, 2, 0]), config, values, np.array([8.0]))
    assert advantage == pytest.approx([2.2, 6, -1.6, 5, -6])
    assert targets == pytest.approx([4.2, 10, 1.4, 6, 0])


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.integers(0, 99))
def test_with_no_discount_the_critics_target_is_the_return_whatever_its_values(lengths, seed):
    credit, values = np.random.default_rng(seed).normal(size=(2, sum(lengths)))
    config = AlgorithmConfig(ppo={"gamma": 1, "lam": 1})
    _, targets = gae([episode(length) for length in lengths], credit, config, values, np.zeros(0))
    returns = [10 + part[::-1].cumsum()[::-1] for part in np.split(credit, np.cumsum(lengths)[:-1])]
    assert targets == pytest.approx(np.concatenate(returns))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(e, c, k): return [1]", "one number for each of 2 steps"),
        ("g = 1", "no function or class f"),
        ("(", "cannot load"),
        (
            "import t2spo_ray as t\nclass f(t.Algorithm):\n def advantages(s, b): return [1, 2]",
            "must return t2spo_ray.Adv",
        ),
        (
            "from t2spo_ray import *\nclass f(Algorithm):\n advantages = lambda s, b: Advantages([1, 2], {'a': 'b'})",
            "no number",
        ),
        ("import t2spo_ray as t\nclass f(t.Algorithm):\n def advantage(s, b): pass", "lacks the method advantages"),
    ],
)
def test_a_users_broken_algorithm_is_named(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(ConfigError, match=message):
        config = load_config(None, [f"algorithm.name={tmp_path}/mine.py:f", "credit.weight=0"])
        Memory(config).credit([episode(2)], {})


@pytest.mark.parametrize("name", ["t2po", "auto", "mine.py"])
def test_an_unknown_name_is_refused_with_the_known_ones(name):
    with pytest.raises(ConfigError, match=r"use one of t2spo-gae, t2spo, .*FILE\.py:FUNCTION"):
        load_algorithm(AlgorithmConfig(name=name))


def test_a_class_gets_its_options_declares_its_needs_and_returns_metrics():
    config = load_config("quickstart", [f"algorithm.name={CLASS}", "algorithm.options.cost=0.5"])
    episodes = [episode(1), episode(3, seen=[*"aabz"])]
    found = Memory(config).credit(episodes, {})[0]
    assert found.per_step.tolist() == [0, -0.5, 0, 0]
    assert found.metrics == {"idle_share": 0.25}
    assert not algorithm_needs(config).estimator


@pytest.mark.parametrize(
    ("name", "option", "message"),
    [(CLASS, "cots=1", "cots: Extra .* cost"), (CLASS, "cost=-1", "cost: Input should be"), ("grpo", "cost=1", "none")],
)
def test_a_bad_option_is_named_beside_the_known_ones(name, option, message):
    with pytest.raises(ConfigError, match=message):
        load_algorithm(load_config("quickstart", [f"algorithm.name={name}", f"algorithm.options.{option}"]).algorithm)


@pytest.mark.parametrize("scores", [[0.1 + 0.2, 0.3, 0.3, 0.3], [0.3001, 0.3, 0.3, 0.3]])
def test_nearly_equal_scores_do_not_multiply_a_penalty(scores):
    batch = [replace(episode(1, "failure", malformed=[0] * (at == 1)), score=each) for at, each in enumerate(scores)]
    found = outcome_advantage(batch, AlgorithmConfig(feedback="score"))
    assert found[1] - found[2] == pytest.approx(-0.1)
    assert abs(found).max() < 1


@pytest.mark.slow
@pytest.mark.parametrize("over", ["episodes", "steps"])
@pytest.mark.parametrize("name", ALGORITHMS)
@given(
    st.lists(st.tuples(st.integers(1, 4), st.sampled_from([0, 0.3, 0.3001, 1]), st.booleans()), min_size=1, max_size=6)
)
def test_advantages_are_bounded_and_a_rounding_error_barely_moves_them(name, over, drawn):
    algorithm = load_algorithm(AlgorithmConfig(name=name, feedback="score", normalize_over=over))

    def found(error):
        episodes = [
            replace(episode(length, "failure", malformed=[0] * bad), score=score + error * (at == 0))
            for at, (length, score, bad) in enumerate(drawn)
        ]
        for at, each in enumerate(episodes):
            each.steps[:] = [replace(step, action=str(at % 2)) for step in each.steps]
        steps = sum(length for length, _, _ in drawn)
        return algorithm.advantages(Batch(episodes, Estimates.none(episodes), {"critic": np.zeros(steps)})).per_step

    assert abs(found(0)).max() < 20
    assert found(1e-9) == pytest.approx(found(0), abs=1e-4)
