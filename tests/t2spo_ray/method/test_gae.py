"""`t2spo-gae`, and the estimator of values behind it."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from t2spo_ray import Trajectory, make_algorithm
from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.config.loading import load_config
from t2spo_ray.errors import ConfigError, DataError
from t2spo_ray.method.gae import spreads
from t2spo_ray.method.outcome import next_values
from t2spo_ray.method.registry import load_algorithm, resolved
from t2spo_ray.types import Batch, Estimates, Prior
from tests.t2spo_ray.method.test_graph import discounted, episodes, errands, path

SMALL = ["estimator.min_support=16"]


def trained(rounds, *settings, name="t2spo-gae", change=lambda each: each, **options):
    """The algorithm after some rounds of errands, and its last advantages."""
    algorithm, rng = make_algorithm(name, [*SMALL, *settings]), np.random.default_rng(0)
    for _ in range(rounds):
        advantages = algorithm.advantages([*map(change, errands(rng, **options))])
    return algorithm, np.concatenate(advantages)


def test_gae_and_its_labels_by_hand():
    played = episodes(path("abc"), path("ad", "failure"))
    prior = Prior(np.array([0.5, 0.75, 0.5]), np.array([0.75, 0, 0]), trust=0.5)
    batch = Batch(played, replace(Estimates.none(played), prior=prior))
    algorithm = load_algorithm(AlgorithmConfig(options={"lam": 0.5, "weight": 2}))
    level = np.mean([1 - 0.5, 1 - 0.75, 0 - 0.5]) / 2
    even, three_to_one = 2 * np.sqrt([0.25 + 0.01, 0.1875 + 0.01])
    last = (0.25 - level) / three_to_one
    weighted = np.array([0.25 / even + 0.5 * last, last, (-0.5 - level) / even])
    contrast = 0.5 / (0.5 + 0.05)
    found = algorithm.advantages(batch)
    assert found.credit == pytest.approx(2 * contrast * weighted / np.sqrt(np.mean(weighted**2) + 0.01**2))
    assert found.per_step - found.credit == pytest.approx(np.array([1, 1, -1]) / 2**0.5)
    assert found.state_values == pytest.approx(prior.before + level)
    assert found.action_values == pytest.approx([0.75 + level, 1, 0])
    gae = np.array([0.25 + 0.5 * 0.25, 0.25, -0.5])
    assert algorithm.history_labels(batch) == pytest.approx(prior.before + gae)
    assert algorithm.history_labels(Batch(played, Estimates.none(played))).tolist() == [1, 1, 0]


def test_a_group_of_close_scores_gets_about_the_credit_of_wins_and_losses_and_a_tied_one_no_boost():
    scores = {0: (1.0, 0.0), 1: (1.0, 0.8), 2: (1.0, 1.0), 3: (1.0, 0.998)}
    played = episodes(*(replace(path("ab", "failure"), group=at, rewards=[s]) for at in scores for s in scores[at]))
    values = np.repeat([0.5, 0.9, 1, 0.999], 2)
    batch = Batch(played, replace(Estimates.none(played), prior=Prior(values, np.zeros(8), trust=1)))
    algorithm = load_algorithm(AlgorithmConfig())
    algorithm.failures = np.zeros(100)
    assert spreads(algorithm.scaled(played, None))[::2] == pytest.approx([1, 0.231, 1, 0.998], abs=1e-3)
    wide, close, tied, nearly = algorithm.advantages(batch).credit[::2]
    assert 2 * wide > close > wide / 2 and tied == 0 and 0 < nearly < wide / 50


def test_a_rise_in_value_counts_for_more_where_success_is_far_off():
    played = episodes(path("abcde"), path("ab", "failure"))
    values = np.array([0.01, 0.06, 0.5, 0.55, 0.01])
    prior = Prior(values, next_values(values, played), trust=1)
    algorithm = load_algorithm(AlgorithmConfig(options={"lam": 0}))
    far, _, near, *_ = algorithm.advantages(Batch(played, replace(Estimates.none(played), prior=prior))).credit
    assert far > 3 * near > 0


@pytest.mark.parametrize(("cut", "gamma"), [(0, 1), (1, 0.975), (4, 0.9)])
def test_the_discount_fades_as_fewer_episodes_run_out_of_steps(cut, gamma):
    played = episodes(*[path("abc", "truncated")] * cut, *[path("abc")] * (4 - cut))
    assert discounted(played).gamma == pytest.approx(gamma)


def test_a_group_in_which_none_ran_out_of_steps_has_no_discount():
    played = episodes(path("abc", "truncated"), path("abc"), *[replace(path("abc"), group=1)] * 2)
    assert discounted(played).gamma == pytest.approx([0.975] * 4 + [1] * 4)


@pytest.mark.parametrize("name", ["t2spo-gae", "t2spo-graph", "graph"])
@pytest.mark.parametrize(("scale", "offset"), [(1e-4, 0), (100, -5), (1e6, 3)])
def test_credit_ignores_the_scale_and_the_offset_of_rewards(name, scale, offset):
    def credit(scale, offset):
        rng, memory = np.random.default_rng(0), make_algorithm(name, SMALL * (name != "graph"))._memory
        for _ in range(2):
            batch = [replace(each, keys=[0, 1, each.actions[1], 2]) for each in errands(rng)]
            batch = [
                replace(each, ending="truncated", rewards=[0, 0, scale * ((each.ending == "success") + offset)])
                for each in batch
            ]
            found = memory.credit(episodes(*batch), {})[0].credit
        return found

    plain = credit(1, 0)
    assert plain.any()
    assert credit(scale, offset) == pytest.approx(plain, abs=1e-3)


@pytest.mark.parametrize("regressor", ["ridge", "trees", "tabpfn", "knn"])
@pytest.mark.parametrize("name", ["t2spo-gae", "t2spo-graph"])
def test_what_other_tasks_showed_ranks_the_steps_of_a_group_that_all_failed(name, regressor):
    algorithm, _ = trained(4, f"estimator.name={regressor}", name=name)
    assert algorithm.metrics["estimator/trust"] == 1
    failed = [
        Trajectory("Bring the cup.", ["Start.", "Hall.", "Yard.", "End."], ["walk", action, "hand over"], "failure")
        for action in ["fetch cup", "rest"]
    ]
    other_task = [each for each in errands(np.random.default_rng(1)) if each.group == 1]  # so that not all episodes tie
    fetched, rested, *_ = algorithm.advantages([*failed, *other_task])
    assert rested[2] > fetched[2]  # to fail with the thing in hand is the larger surprise
    assert fetched[1] - fetched[2] > 0.5 + rested[1] - rested[2]


@pytest.mark.parametrize("name", ["t2spo-gae", "t2spo-graph"])
def test_predictions_that_lag_do_not_teach_settling_for_a_partial_score(name):
    """After rounds of low scores, buying at once for 0.6 must still lose to two more steps and 0.8."""

    def shopping(group, scale):
        for seen, score in ((["mug"], 0.6), (["mug", "red", "red large"], 0.8), (["mug", "blue"], 0.5)):
            rewards = [*[0] * (len(seen) - 1), score * scale]
            yield Trajectory("red large mug", [*seen, "end"], [*seen[1:], "buy"], "failure", group, rewards=rewards)

    memory = make_algorithm(name, SMALL)._memory
    for _ in range(4):
        memory.credit(episodes(*(each for group in range(16) for each in shopping(group, 0.05))), {})
    advantages, _, metrics = memory.credit(episodes(*shopping(0, 1)), {})
    at_once, going_on, *_ = advantages.credit
    assert metrics["estimator/trust"] > 0.5
    assert going_on > at_once


def test_an_estimator_that_knows_nothing_gets_little_trust():
    assert trained(12, blind=True)[0].metrics["estimator/trust"] < 0.2


def test_it_learns_in_a_language_without_spaces():
    def in_chinese(each):
        actions = ["走路", "去拿杯子" if "fetch" in each.actions[1] else "休息一下", "交出"]
        return replace(each, task="请把杯子带来。", observations=["房间里很安静。"] * 4, actions=actions)

    assert trained(4, change=in_chinese)[0].metrics["estimator/correlation"] > 0.3


def with_features(each, width=3):
    """The text no longer shows whether the thing was fetched, and a feature does."""
    features = np.zeros((3, width))
    features[2, 0] = "fetch" in each.actions[1]
    return replace(each, actions=["walk", "act", "hand over"], features=features)


def test_a_trainers_features_are_read():
    without = trained(6, change=lambda each: replace(with_features(each), features=None))[0]
    assert trained(6, change=with_features)[0].metrics["estimator/correlation"] > 0.3
    assert without.metrics["estimator/correlation"] < 0.15


def test_features_that_do_not_fit_are_refused():
    algorithm, batch = trained(1, change=with_features)[0], errands(np.random.default_rng(1))
    with pytest.raises(DataError, match="Give the same features"):
        algorithm.advantages([with_features(each, 4) for each in batch])
    with pytest.raises(ValueError, match="all trajectories"):
        algorithm.advantages([with_features(batch[0]), batch[1]])
    with pytest.raises(ConfigError, match=r"estimator\.features=hidden"):
        trained(1, "estimator.features=words", change=with_features)
    for features in (np.zeros((2, 3)), np.zeros((3, 1025)), np.full((3, 1), np.nan)):
        with pytest.raises(ValueError, match="features must have"):
            replace(batch[0], features=features)


def test_its_state_is_bounded_and_resumes_bit_for_bit(tmp_path):
    settings = [*SMALL, "estimator.history_rows=100"]
    algorithm, restored = trained(3, *settings, change=with_features)[0], make_algorithm("t2spo-gae", settings)
    algorithm.save(tmp_path)
    restored.restore(tmp_path)
    for seed in (1, 2):
        batch = [*map(with_features, errands(np.random.default_rng(seed)))]
        np.testing.assert_array_equal(algorithm.advantages(batch), restored.advantages(batch))
    history = restored._memory.estimator.history
    assert {len(each) for each in (history.features, history.labels, history.groups)} == {100}


def test_a_batch_is_scored_before_it_is_admitted():
    memory = [make_algorithm("t2spo-gae", SMALL)._memory.estimator for _ in range(2)]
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


@pytest.mark.parametrize(
    ("recipe", "settings", "expected"),
    [
        *[(each, [], ("t2spo-gae", "ridge", "hidden")) for each in (None, "quickstart", "agent", "chat", "agent-1.5b")],
        ("quickstart", ["estimator.name=tabpfn"], ("t2spo-gae", "tabpfn", "hidden")),
        ("quickstart", ["algorithm.name=t2spo"], ("t2spo", "tabpfn", "encoder")),
        *[(each, [], ("t2spo", "tabpfn", "encoder")) for each in ("alfworld-1.5b", "webshop-7b")],
    ],
)
def test_the_defaults(recipe, settings, expected):
    config = resolved(load_config(recipe, settings))
    assert (config.algorithm.name, config.estimator.name, config.estimator.features) == expected


RETURNS = st.lists(st.sampled_from([0, 0, 0.2, 0.7, 1]), min_size=8, max_size=8).map(np.array)
SEEDS = st.integers(0, 99)


def credit_for(returns, seed, algorithm=None, cost=0.0):
    """The credit of two groups of four episodes of three steps, under arbitrary predictions."""
    played = episodes(
        *(path("abcd", "done", group=at // 4, rewards=[-cost, -cost, each]) for at, each in enumerate(returns))
    )
    values = np.random.default_rng(seed).random(24)
    estimates = replace(Estimates.none(played), prior=Prior(values, next_values(values, played), trust=1))
    return (algorithm or load_algorithm(AlgorithmConfig())).advantages(Batch(played, estimates)).credit


@given(RETURNS, SEEDS, st.floats(0, 1e-3))
def test_a_small_change_in_rewards_makes_a_small_change_in_credit(returns, seed, size):
    returns[[0, 1, 4]] = 1, 0, 1
    nudged = returns + size * np.random.default_rng(seed).uniform(-1, 1, 8)
    assert np.abs(credit_for(nudged, seed, cost=size) - credit_for(returns, seed)).max() <= 100 * size + 1e-9


@given(RETURNS, SEEDS, st.floats(1e-3, 1e3), st.floats(-10, 10))
def test_the_scale_and_the_offset_of_any_returns_change_nothing(returns, seed, scale, offset):
    returns[[0, 1, 4]] = 1, 0, 1
    assert credit_for(scale * (returns + offset), seed) == pytest.approx(credit_for(returns, seed), abs=1e-6)


@given(RETURNS, SEEDS, st.sampled_from([-1e6, 1e6]))
def test_one_outlier_is_forgotten(returns, seed, outlier):
    returns[:3] = 1, 0, 0
    plain, disturbed = (load_algorithm(AlgorithmConfig()) for _ in range(2))
    credit_for(returns, seed, plain)
    credit_for([outlier, *returns[1:]], seed, disturbed)
    assert credit_for(returns, seed, disturbed) == pytest.approx(credit_for(returns, seed, plain), abs=1e-6)


@given(RETURNS, SEEDS)
def test_a_task_that_pays_1_keeps_its_credit_beside_one_that_pays_100(returns, seed):
    returns[[0, 1, 4, 5]] = 1, 0, 1, 0
    assert credit_for(returns * np.repeat([1, 100], 4), seed) == pytest.approx(credit_for(returns, seed))


@given(st.floats(-100, 100), SEEDS)
def test_credit_vanishes_where_all_episodes_tie(score, seed):
    assert credit_for([score] * 8, seed) == pytest.approx(0, abs=1e-6)
