"""Graph credit, with and without the estimator's prior."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from t2spo_ray import Trajectory, make_algorithm
from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.method.outcome import step_rewards
from t2spo_ray.method.registry import load_algorithm
from t2spo_ray.method.trajectory import as_episodes
from t2spo_ray.method.transitions import END, Transitions
from t2spo_ray.types import Batch, Estimates, Prior


def path(states, ending="success", actions=None, **fields):
    """Each letter is a state, and by default an action is named by where it leads."""
    return Trajectory("task", [*states], [*(actions or states[1:])], ending, **fields)


def episodes(*batch):
    return as_episodes(batch, 1, ["observation"], 0)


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
    values = graph.values(step_rewards(batch, AlgorithmConfig()), 0.5)
    assert values[graph.source] == pytest.approx(np.array([2, 6, 2, 6, 2]) / 11)


@given(PATHS, st.floats(0, 0.95), st.sampled_from([0, 0.5, 3]), st.integers(0, 99))
def test_the_solved_values_are_those_of_value_iteration(batch, gamma, strength, seed):
    graph, rng = Transitions.of(episodes(*batch)), np.random.default_rng(seed)
    reward, prior = rng.normal(size=len(graph.source)), rng.normal(size=graph.states)
    prior[END] = 0
    expected = prior.copy()
    for _ in range(400):
        for state in {*graph.source}:
            steps = graph.source == state
            returns = reward[steps] + gamma * expected[graph.target[steps]]
            expected[state] = (returns.sum() + strength * prior[state]) / (len(returns) + strength)
    assert graph.values(reward, gamma, prior, strength) == pytest.approx(expected, abs=1e-6)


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


def test_a_cut_off_goes_on_where_another_episode_did_and_a_failure_does_not():
    assert credit(episodes(path("ab", "truncated"), path("acbz")))[0] > 0
    assert credit(episodes(path("ab", "failure"), path("acbz")))[0] < 0


def test_luck_earns_nothing():
    gamble = [path("az", ending, actions="g") for ending in ("success", "failure")]
    assert not credit(episodes(*gamble)).any()
    lucky, unlucky, safe = credit(episodes(*gamble, path("az", actions="s")))
    assert lucky == unlucky < 0 < safe


def test_rewards_by_step_go_to_the_steps_that_earned_them():
    batch = [path("abz", "failure", "xp", rewards=[1, 0]), path("abz", "failure", "yq", rewards=[0, 0.5])]
    assert credit(episodes(*batch)).tolist() == pytest.approx([1, -1, -1, 1])


@pytest.mark.parametrize("apart", [{"group": 1}, {"keys": [1, 2]}, {"commands": [["other"], []]}], ids=str)
def test_states_are_merged_only_within_a_group_and_by_their_identity(apart):
    assert credit(episodes(path("ax", "failure"), path("az"))).all()
    assert not credit(episodes(path("ax", "failure"), path("az", **apart))).any()


def test_keys_merge_states_whose_observations_differ():
    assert credit(episodes(path("ax", "failure", keys=[(1,), 2]), path("bz", keys=[(1,), 3]))).tolist() == [-1, 1]


def test_a_prior_gives_credit_to_states_seen_once_in_a_group_that_never_succeeds():
    batch = episodes(path("abc", "truncated"), path("de", "truncated"))
    prior = Prior(np.array([0.2, 0.6, 0.6]), np.array([0.6, 0.9, 0.1]), trust=1)
    assert not credit(batch).any()
    assert np.sign(full := credit(batch, "t2spo-graph", prior)).tolist() == [1, 1, -1]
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


SETTINGS = ["estimator.checkpoint=mini-pfn", "estimator.min_support=16"]


@pytest.mark.parametrize("regressor", ["tabpfn", "knn"])
def test_what_other_tasks_showed_ranks_the_steps_of_a_group_that_all_failed(regressor):
    algorithm, rng = (
        make_algorithm("t2spo-graph", [*SETTINGS, f"estimator.name={regressor}", "estimator.neighbours=1"]),
        np.random.default_rng(0),
    )
    for _ in range(4):
        algorithm.advantages(errands(rng))
    assert algorithm.metrics["estimator/trust"] == 1
    cut = [
        Trajectory("Bring the cup.", ["Start.", f"Hall {at}.", f"End {at}."], ["walk", action], "truncated")
        for at, action in enumerate(["fetch cup", "rest"])
    ]
    fetched, rested = algorithm.advantages(cut)
    assert fetched[1] > 0.5 > -0.5 > rested[1]


def test_an_estimator_that_knows_only_the_step_leaves_graphs_advantages_exactly():
    ours, plain, rng = make_algorithm("t2spo-graph", SETTINGS), make_algorithm("graph"), np.random.default_rng(0)
    for _ in range(8):
        batch = errands(rng, blind=True)
        np.testing.assert_array_equal(ours.advantages(batch), plain.advantages(batch))
    assert ours.metrics["estimator/correlation_groups"] > 30


def test_a_batch_is_scored_before_it_is_admitted():
    memory = [
        make_algorithm("t2spo-graph", [*SETTINGS, "algorithm.feedback=success"])._memory.estimator for _ in range(2)
    ]
    first, second = (errands(np.random.default_rng(seed)) for seed in (0, 1))
    opposite = [replace(each, ending="failure" if each.ending == "success" else "success") for each in second]
    assert [each.score(episodes(*first)).prior for each in memory] == [None, None]
    one, other = (each.score(episodes(*batch)).prior for each, batch in zip(memory, (second, opposite), strict=True))
    assert one.before.tolist() == other.before.tolist()
    assert memory[0].history.labels.tolist() != memory[1].history.labels.tolist()
    with pytest.raises(ValueError, match="evaluation episodes"):
        memory[0].score(
            [replace(each, assignment=replace(each.assignment, held_out=True)) for each in episodes(*first)]
        )


def test_a_prior_that_lags_does_not_teach_settling_for_a_partial_score():
    """After rounds of low scores, buying at once for 0.6 must still lose to two more steps and 0.9."""

    def shopping(group, scale):
        for seen, score in ((["mug"], 0.6), (["mug", "red", "red large"], 0.9), (["mug", "blue"], 0.3)):
            rewards = [*[0] * (len(seen) - 1), score * scale]
            yield Trajectory("red large mug", [*seen, "end"], [*seen[1:], "buy"], "failure", group, rewards=rewards)

    algorithm = make_algorithm(
        "t2spo-graph", ["estimator.name=knn", "estimator.neighbours=1", "estimator.min_support=2"]
    )
    for _ in range(4):
        algorithm.advantages([each for group in range(16) for each in shopping(group, 0.05)])
    at_once, going_on, _ = algorithm.advantages([*shopping(0, 1)])
    assert algorithm.metrics["estimator/trust"] == 1
    assert going_on[0] - 1 > at_once[0]  # their outcome advantages are 1 and 0


def test_without_rewards_make_algorithm_is_the_trainers_default():
    ours, told = (make_algorithm("t2spo-graph", SETTINGS + more) for more in ([], ["algorithm.feedback=success"]))
    for seed in range(6):
        batch = errands(np.random.default_rng(seed))
        np.testing.assert_array_equal(np.concatenate(ours.advantages(batch)), np.concatenate(told.advantages(batch)))
    assert ours.metrics["estimator/trust"] > 0
