import pytest
from hypothesis import given
from hypothesis import strategies as st

from t2spo_ray.errors import ConfigError
from t2spo_ray.studies.grid import grid
from t2spo_ray.studies.scores import score_tasks
from tests.helpers import episode


def test_seeds_vary_slowest_and_only_top_level_commas_split():
    given = [
        "algorithm.name=grpo, graph",
        "run.seed=0,1",
        "estimator.state_fields=[task,deeds]",
        r"env.system=Be\, well",
    ]
    points = grid("quickstart", given)
    assert [point.name for point in points] == [
        f"algorithm.name-{name}_run.seed-{seed}" for seed in (0, 1) for name in ("grpo", "graph")
    ]
    assert {(p.config.estimator.state_fields, p.config.env.system) for p in points} == {(("task", "deeds"), "Be, well")}


@pytest.mark.slow
@given(st.sets(st.text("a/.é-:", min_size=1, max_size=200), min_size=2, max_size=4))
def test_any_values_give_distinct_plain_folder_names(values):
    names = [point.name for point in grid("quickstart", [f"env.system={','.join(values)}"])]
    assert len({*names}) == len(values)
    assert all(name.isascii() and "/" not in name and len(name) < 200 for name in names)


@pytest.mark.parametrize(
    ("overrides", "error"),
    [
        (["learner.lr=1e-3,0.001"], "same settings"),
        (["grpo"], "not of the form"),
        ([f"{key}={','.join(map(str, range(1, 99)))}" for key in ("run.seed", "env.window")], "9,604 runs"),
        (["rollout.workers=1,2"], "one arm"),
    ],
)
def test_a_bad_grid_is_refused_before_any_run(overrides, error):
    with pytest.raises(ConfigError, match=error):
        grid("quickstart", overrides)


def test_avg_and_pass_at_k_by_hand():
    wins = {0: 4, 1: 1, 2: 0, 3: 0}
    found = score_tasks(
        [episode(1, "success" if m < wins[g] else "failure", group=g, member=m) for g in wins for m in range(4)]
    )
    assert (found.tasks, found.success.value, found.pass_at_k.value) == (4, 5 / 16, 0.5)
    assert (found.success.low, found.success.high) == (0, 1)
