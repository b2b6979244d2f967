"""Step credit does no harm: on tasks that are built to mislead it, a tabular player learns as well as with GRPO."""

import pytest

from t2spo_ray import make_algorithm
from tests.traps import TRAPS, final_score

pytestmark = pytest.mark.slow


def score(trap, name, *settings, seed=0):
    return final_score(TRAPS[trap], make_algorithm(name, settings).advantages, seed)


@pytest.mark.parametrize("trap", TRAPS)
def test_each_ends_within_five_points_of_grpo(trap):
    scores = {name: score(trap, name) for name in ("grpo", "graph", "t2spo-graph", "t2spo-gae")}
    assert scores["grpo"] > 0.85
    assert min(scores.values()) > scores["grpo"] - 0.05, scores


@pytest.mark.parametrize("name", ["graph", "t2spo-gae"])
def test_another_tasks_cut_offs_never_teach_the_gamble(name):
    """A discount for the whole round does so on about half of all seeds, so one seed would not show it."""
    assert min(score("shortcut_beside_maze", name, seed=seed) for seed in (2, 4)) > 0.95


def test_a_fixed_discount_falls_into_the_shortcut():
    assert score("shortcut", "t2spo-gae", "algorithm.options.gamma=0.8") < 0.8
