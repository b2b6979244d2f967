import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from t2spo_ray import step_credit
from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.method.registry import load_algorithm
from t2spo_ray.method.t2spo import score_episodes
from t2spo_ray.types import Batch, Estimates
from tests.helpers import BARE, episode


def credit(distance, next_distance, endings=None, mask=None, **options):
    endings = np.array(list(endings or "." * len(distance)), str)
    flags = {"success": endings == "s", "failure": endings == "f", "truncated": endings == "t"}
    return step_credit(distance, next_distance, mask=mask or [True] * len(distance), **flags, **options)


def normalized(drops):
    progress = np.arcsinh(drops)
    return progress / math.sqrt(np.mean(progress**2))


def test_a_case_worked_by_hand():
    # asinh(2) = 1.443635, asinh(-1) = -0.881374, asinh(4) = 2.094713; their rms is 1.554432
    assert credit([5, 3, 4], [3, 4, 99], "..s") == pytest.approx([0.928722, -0.567007, 1.347574], abs=1e-5)


@pytest.mark.parametrize(("optimizer", "cut_off"), [("grpo", 0), ("ppo", 3)])
def test_endings_and_that_zeroed_ones_stay_in_the_rms(optimizer, cut_off):
    result = credit([5, 2, 7, 8], [4, 9, 1, 5], ".sft", optimizer=optimizer)
    assert result == pytest.approx(normalized([1, 2, 0, cut_off]))


def test_masked_rows_get_nothing_and_stay_out_of_the_rms():
    result = credit([5, 90, np.nan, 3], [4, 0, 1, 1], mask=[True, False, False, True])
    assert result == pytest.approx(np.insert(normalized([1, 2]), 1, [0, 0]))


def test_an_invalid_prediction_masks_only_the_steps_that_need_it():
    result = credit([5, np.inf, 3, 2, 4], [np.nan, 3, 2, np.nan, np.nan], "...sf")
    assert result == pytest.approx([0, 0, *normalized([1, 2, 0])])


def test_no_mean_is_subtracted():
    assert credit([3, 2, 1], [2, 1, 0]) == pytest.approx([1, 1, 1])


def test_clip_comes_before_weight_and_gate():
    result = credit([50] + [1] * 99, [0] + [1] * 99, weight=2, gate=[0.25] + [1] * 99)
    assert result[0] == pytest.approx(2 * 0.25 * 3)


def test_gamma_discounts_the_next_distance():
    assert credit([4, 4], [2, 8], gamma=0.5) == pytest.approx(normalized([3, 0]))


@pytest.mark.parametrize(("distance", "mask"), [([], None), ([1, 2], [False, False]), ([0, 0], None)])
def test_nothing_to_normalize_gives_zeros(distance, mask):
    assert credit(distance, [0] * len(distance), mask=mask).tolist() == [0] * len(distance)


STEP = st.tuples(st.floats(0, 100), st.floats(0, 100), st.sampled_from(".sft"), st.booleans(), st.floats(0, 1))


@given(st.lists(STEP, min_size=1), st.floats(0, 1), st.sampled_from(["grpo", "ppo"]))
def test_equals_the_formula_written_as_a_loop(steps, gamma, optimizer):
    progress = []
    for here, there, ending, _, _ in steps:
        zeroed = ending == "f" or (ending == "t" and optimizer == "grpo")
        progress.append(0 if zeroed else math.asinh(here - gamma * (0 if ending == "s" else there)))
    kept = [value for value, step in zip(progress, steps, strict=True) if step[3]]
    rms = math.sqrt(sum(value**2 for value in kept) / max(len(kept), 1))
    expected = [
        0.7 * gate * max(-1.5, min(1.5, value / (rms + 1e-8))) * valid
        for value, (*_, valid, gate) in zip(progress, steps, strict=True)
    ]
    here, there, endings, mask, gate = zip(*steps, strict=True)
    result = credit(here, there, endings, mask, gate=gate, gamma=gamma, weight=0.7, clip=1.5, optimizer=optimizer)
    assert result == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"gate": 1.5}, "gate"),
        ({"optimizer": "sgd"}, "optimizer"),
        ({"mask": [True]}, "mask has shape"),
        ({"failure": [False, True]}, "only one of"),
        ({"clip": -1}, "clip"),
    ],
)
def test_bad_arguments_are_named(change, cause):
    good = {"success": [False, True], "failure": [False] * 2, "truncated": [False] * 2, "mask": [True] * 2}
    with pytest.raises(ValueError, match=cause):
        step_credit([2, 1], [1, 0], **good | change)


def test_a_distance_never_crosses_into_the_next_episode():
    batch = [episode(2, "truncated"), episode(2, "success"), episode(2, "failure")]
    scores = score_episodes(batch, np.array([9.0, 8, 4, 2, 7, 4]), BARE)
    assert scores.credit == pytest.approx(normalized([1, 0, 2, 2, 3, 0]))


def test_a_step_that_leaves_the_observation_unchanged_is_masked():
    batch = [episode(4, "truncated", seen=["a", "b", "b", "c", "c"])]
    scores = score_episodes(batch, np.array([9.0, 8, 3, 1]), BARE)
    assert scores.mask.tolist() == [True, False, True, False]
    assert scores.credit == pytest.approx(np.insert(normalized([1, 2]), [1, 2], 0))


def test_rounding_noise_is_not_scaled_up_into_credit():
    """TabPFN#800"""
    batch, distance = [episode(50, "truncated")], 7 + np.random.default_rng(0).normal(0, 1e-5, 50)
    assert np.abs(score_episodes(batch, 7 + 1000 * (distance - 7), BARE).credit).max() > 1
    assert not score_episodes(batch, distance, BARE).credit.any()


def test_a_loop_earns_credit_under_the_papers_formula_and_none_under_graph_credit():
    """Four gains of 1 and one loss of 4 lead back to the start, and 4 asinh(1) is more than asinh(4)."""
    distance = np.array([9.0, 8, 7, 6, 5, 9])
    looping, direct = episode(6, seen=[*"abcdeaz"]), episode(1, seen=[*"az"])
    assert score_episodes([looping], distance, BARE).credit[:5].sum() > 0.8
    batch = [
        replace(
            each,
            steps=[
                replace(step, action=after, key=step.observation) for step, after in zip(each.steps, path, strict=True)
            ],
        )
        for each, path in ((looping, "bcdeaz"), (direct, "z"))
    ]
    graph = load_algorithm(AlgorithmConfig(name="graph", options={"gamma": 0.98}))
    assert graph.advantages(Batch(batch, Estimates.none(batch))).credit[:5].sum() < 0
