"""What must hold for every algorithm."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t2spo_ray import Trajectory, make_algorithm
from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.config.loading import load_config
from t2spo_ray.errors import ConfigError
from t2spo_ray.method import outcome
from t2spo_ray.method.memory import Memory
from t2spo_ray.method.registry import load_algorithm
from t2spo_ray.method.trajectory import as_episodes
from t2spo_ray.types import Batch, Estimates, by_episode
from tests.helpers import ON_REWARDS

REWARDS = st.sampled_from([0, 0, 0.3, 0.9, 1, -0.05, -40])
PLAYS = st.tuples(
    st.integers(0, 2),
    st.lists(st.tuples(st.sampled_from("ab"), REWARDS), min_size=1, max_size=3),
    st.sampled_from(["success", "failure", "truncated"]),
)
BATCHES = st.lists(PLAYS, min_size=2, max_size=10)


def episodes_of(plays, round=1):
    batch = []
    for task, turns, ending in plays:
        actions, rewards = zip(*turns, strict=True)
        seen = [f"Took {' '.join(actions[:at])}." for at in range(len(turns) + 1)]
        batch.append(Trajectory(f"Task {task}.", seen, actions, ending, rewards=rewards))
    return as_episodes(batch, round, ("task", "observation"), 2)


def critic(episodes, value):
    """A critic's reading, from a function of an observation."""
    seen = [step.observation for each in episodes for step in each.steps]
    seen += [each.final_observation for each in episodes if each.ending == "truncated"]
    return {"critic": np.array([*map(value, seen)], float)}


@pytest.mark.parametrize("name", ON_REWARDS)
@given(BATCHES)
def test_a_better_return_never_gets_a_lower_outcome_advantage(name, plays):
    """With no step credit and no discount, that is the advantage of an episode's first step."""
    plain = {
        "gigpo": ["algorithm.gigpo.weight=0"],
        "graph": ["algorithm.options.weight=0"],
        "ppo": ["algorithm.ppo={gamma: 1, lam: 1}"],
    }
    config = load_config(None, [f"algorithm.name={name}", *plain.get(name.removeprefix("t2spo-"), [])])
    episodes = episodes_of(plays)
    batch = Batch(episodes, Estimates.none(episodes), critic(episodes, lambda _: 0))
    firsts = [each[0] for each in by_episode(load_algorithm(config.algorithm).advantages(batch).per_step, episodes)]
    returns = [sum(reward for _, reward in turns) for _, turns, _ in plays]
    for one, other in np.ndindex(len(plays), len(plays)):
        if plays[one][0] == plays[other][0] and returns[one] > returns[other] + 1e-9:
            assert firsts[one] > firsts[other]


@pytest.mark.parametrize("name", ON_REWARDS)
def test_the_order_of_episodes_changes_nothing(name):
    has_estimator = load_algorithm(load_config(None, [f"algorithm.name={name}"]).algorithm).needs.estimator
    overrides = ["estimator={features: words, name: trees, min_support: 16}"] * has_estimator
    overrides += ["credit.gate_by=constant"] * (name in ("t2spo", "t2spo-ppo"))
    memory = Memory(load_config(None, [f"algorithm.name={name}", *overrides]))
    rng = np.random.default_rng(0)
    for round in range(1, 5):  # in which `a` wins, so that an estimator earns some trust
        turns = [[(action, 0) for action in rng.choice(["a", "b"], 2)] for _ in range(32)]
        plays = [
            (at % 4, [*each, ("a", each[0][0] == "a")], ["failure", "success"][each[0][0] == "a"])
            for at, each in enumerate(turns)
        ]
        episodes = episodes_of([(task, [(str(a), float(r)) for a, r in each], end) for task, each, end in plays], round)
        _, estimates, _ = memory.credit(episodes, critic(episodes, len))
    assert estimates.credit.any() or not has_estimator
    roll_back = memory.rollback_point()

    def advantages(plays):
        roll_back()
        episodes = episodes_of(plays, 5)
        return by_episode(memory.credit(episodes, critic(episodes, len))[0].per_step, episodes)

    @settings(max_examples=8 if has_estimator else 30)
    @given(BATCHES, st.randoms(use_true_random=False))
    def check(plays, random):
        order = random.sample(range(len(plays)), len(plays))
        plain = advantages(plays)
        for at, found in zip(order, advantages([plays[at] for at in order]), strict=True):
            assert found == pytest.approx(plain[at], abs=1e-6)

    check()


def test_trajectories_with_no_group_are_compared_within_their_task():
    batch = [
        Trajectory(task, ["Go.", ""], ["a"], "done", rewards=[reward])
        for task, reward in zip("abab", [1, 50, 2, 40], strict=True)
    ]
    assert np.concatenate(make_algorithm("rloo").advantages(batch)).tolist() == [-10, 100, 10, -100]
    with pytest.raises(ConfigError, match="needs successes"):
        make_algorithm("grpo", ["algorithm.feedback=success"]).advantages(batch)


def test_the_work_for_a_batch_grows_with_its_size_and_not_with_its_square(monkeypatch):
    """It counts the lines that are run, and the elements of the arrays of groups that are compared."""

    class Counted(np.ndarray):
        def __eq__(self, other):
            work[0] += self.size
            return np.asarray(self) == other

    def trace(*_):
        work[0] += 1
        return trace

    def cost(count):
        episodes = [
            replace(each, error="Traceback")
            for each in episodes_of([(at // 2, [("a", at)], "failure") for at in range(count)])
        ]
        work[0] = 0
        before = sys.gettrace()
        sys.settrace(trace)
        try:
            outcome.outcome_advantage(episodes, AlgorithmConfig())
        finally:
            sys.settrace(before)
        return work[0]

    work = [0]
    groups = outcome.groups
    monkeypatch.setattr(outcome, "groups", lambda episodes: groups(episodes).view(Counted))
    assert cost(2000) < 12 * cost(200)
