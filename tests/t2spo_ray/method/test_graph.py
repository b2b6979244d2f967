"""Graph credit, with and without the estimator's prior."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from t2spo_ray import Trajectory, make_algorithm
from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.method.discounting import Discounted
from t2spo_ray.method.graph import action_values
from t2spo_ray.method.outcome import step_rewards
from t2spo_ray.method.registry import load_algorithm
from t2spo_ray.method.trajectory import as_episodes
from t2spo_ray.method.transitions import Transitions, mean_among
from t2spo_ray.types import Batch, Estimates, Prior


def path(states, ending="success", actions=None, **fields):
    """Each letter is a state, and by default an action is named by where it leads."""
    fields.setdefault("keys", [*states])
    return Trajectory("task", [*states], [*(actions or states[1:])], ending, **fields)


def episodes(*batch):
    return as_episodes(batch, 1, ["observation"], 0)


def discounted(batch, gamma=None):
    return Discounted.of(batch, step_rewards(batch, AlgorithmConfig()), gamma)


def credit(batch, name="graph", prior=None, **options):
    algorithm = load_algorithm(AlgorithmConfig(name=name, feedback="score", options={"weight": 1} | options))
    return algorithm.advantages(Batch(batch, replace(Estimates.none(batch), prior=prior))).credit


PATHS = st.lists(
    st.builds(
        path,
        st.text("abcd", min_size=2, max_size=7),
        st.sampled_from(["success", "failure", "truncated"]),
        group=st.integers(0, 1),
    ),
    min_size=1,
    max_size=6,
)


def test_values_by_hand():
    """V(b) = (1 + V(a) / 2) / 2 and V(a) = (V(b) / 2 + V(b) / 2 + 0) / 3, so V(b) = 6/11 and V(a) = 2/11."""
    batch = episodes(path("abz"), path("abaz", "failure"))
    graph = Transitions.of(batch)
    actions = action_values(graph, discounted(batch, 0.5))
    assert mean_among(actions, graph.source) == pytest.approx(np.array([2, 6, 2, 6, 2]) / 11)


@given(PATHS, st.floats(0, 0.95), st.sampled_from([0, 0.5, 3]), st.integers(0, 99))
def test_the_solved_values_are_those_of_value_iteration(batch, gamma, strength, seed):
    played, rng = episodes(*batch), np.random.default_rng(seed)
    graph = Transitions.of(played)
    reward, prior = rng.normal(size=len(graph.source)), rng.normal(size=graph.states)
    steps = replace(discounted(played, gamma), rewards=reward)
    values = prior.copy()
    for _ in range(400):
        returns = reward + gamma * steps.goes_on * values[graph.target]
        for state in {*graph.source}:
            own = returns[graph.source == state]
            values[state] = (own.sum() + strength * prior[state]) / (len(own) + strength)
    found = action_values(graph, steps, prior[graph.source], strength)
    assert found == pytest.approx(mean_among(returns, graph.edge), abs=1e-6)


@given(PATHS)
def test_credit_sums_to_zero_in_each_state_and_ignores_the_order_of_episodes(batch):
    given_ = credit(played := episodes(*batch))
    assert np.bincount(Transitions.of(played).source, given_) == pytest.approx(0, abs=1e-6)
    backwards = np.split(credit(played[::-1]), np.cumsum([len(each.steps) for each in played[::-1]])[:-1])
    assert np.concatenate(backwards[::-1]) == pytest.approx(given_, abs=1e-6)


def test_a_good_step_of_a_failed_episode_gets_credit_and_a_detour_of_a_success_loses():
    lost, won = np.split(credit(episodes(path("abx", "failure"), path("acabz")), gamma=0.5, floor=1e-3), [2])
    assert lost[0] > 0 > lost[1]
    assert won[0] < 0 < won[3]


def test_nothing_follows_a_cut_off():
    assert credit(episodes(path("ab", "truncated"), path("acbz")))[0] < 0


def test_luck_earns_nothing():
    gamble = [path("az", ending, actions="g") for ending in ("success", "failure")]
    assert not credit(episodes(*gamble)).any()
    lucky, unlucky, safe = credit(episodes(*gamble, path("az", actions="s")))
    assert lucky == unlucky < 0 < safe


def test_rewards_by_step_go_to_the_steps_that_earned_them():
    batch = [path("abz", "failure", "xp", rewards=[1, 0]), path("abz", "failure", "yq", rewards=[0, 0.5])]
    assert credit(episodes(*batch)).tolist() == pytest.approx([1, -1, -1, 1])


@pytest.mark.parametrize("apart", [{"group": 1}, {"keys": [1, 2]}], ids=str)
def test_states_are_merged_only_within_a_group_and_by_their_identity(apart):
    assert credit(episodes(path("ax", "failure"), path("az"))).all()
    assert not credit(episodes(path("ax", "failure"), path("az", **apart))).any()


def test_without_an_identity_a_state_is_its_whole_history():
    graph = Transitions.of(episodes(*[path("abbz", actions=each, keys=None) for each in ("xxx", "xyx", "yxx")]))
    assert graph.source.tolist() == [1, 2, 3, 1, 2, 4, 1, 5, 6]


def test_keys_merge_states_whose_observations_differ():
    assert credit(episodes(path("ax", "failure", keys=[(1,), 2]), path("bz", keys=[(1,), 3]))).tolist() == [-1, 1]


def test_a_prior_gives_credit_to_states_seen_once_in_a_group_that_never_succeeds():
    batch = episodes(path("abc", "failure"), path("de", "failure"), path("fz", group=1))
    prior = Prior(np.array([0.05, 0.6, 0.6, 0.5]), np.array([0.6, 0, 0, 0]), trust=1)
    assert not credit(batch).any()
    assert np.sign(full := credit(batch, "t2spo-graph", prior)).tolist() == [1, -1, -1, 1]
    assert credit(batch, "t2spo-graph", replace(prior, trust=0.25)) == pytest.approx(full / 4)


def errand(rng, group, word, blind=False):
    """Only `fetch` brings the thing, which then makes success likely. No two episodes share a state but their first."""
    fetched = rng.random() < 0.5
    won = rng.random() < (0.5 if blind else 0.9 if fetched else 0.05)
    seen = ["Start.", *(f"Room {rng.integers(1 << 30)}." for _ in range(3))]
    actions = ["walk", f"fetch {word}" if fetched else "rest", "hand over"]
    return Trajectory(f"Bring the {word}.", seen, actions, "success" if won else "failure", group)


def errands(rng, **options):
    return [
        errand(rng, group, word, **options)
        for group, word in enumerate(f"thing{n}" for n in rng.integers(999, size=6))
        for _ in range(4)
    ]


def test_without_trust_the_advantages_are_graphs_exactly():
    batch = episodes(path("abx", "failure"), path("acabz"))
    prior = Prior(np.linspace(0, 1, 6), np.zeros(6), trust=0)
    assert credit(batch, "t2spo-graph", prior).tolist() == credit(batch).tolist()


@pytest.mark.parametrize("name", ["t2spo-graph", "t2spo-gae"])
def test_a_final_answer_that_scored_0_never_gains_over_the_others(name):
    algorithm, rng = make_algorithm(name, ["estimator.min_support=16"]), np.random.default_rng(0)
    for _ in range(6):
        batch = errands(rng)
        for each, advantages in zip(batch, algorithm.advantages(batch), strict=True):
            assert each.ending == "success" or advantages[-1] <= 0
    assert algorithm.metrics["estimator/trust"] == 1


def test_a_tool_that_always_says_ok_merges_no_states():
    def calls(city, ending):
        return Trajectory("Set Rome.", ["Set Rome.", "OK", "OK"], [f"set {city}", f"say {city} is set"], ending)

    batch = [calls("Rome", "success"), *[calls(city, "failure") for city in ("Oslo", "Lima", "Bern")]]
    assert np.concatenate(make_algorithm("t2spo-graph").advantages(batch)[1:]).max() < 0
