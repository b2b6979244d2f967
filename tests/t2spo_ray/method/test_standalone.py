"""`make_algorithm` and `Trajectory`."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from t2spo_ray import make_algorithm
from t2spo_ray.errors import ConfigError, DataError
from tests.helpers import T2SPO_GIGPO
from tests.t2spo_ray.method.test_graph import errands, path

SETTINGS = ["estimator.min_support=16"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["grpo", "rloo", "gigpo", "graph", "t2spo", "t2spo-graph", pytest.param(T2SPO_GIGPO, id="t2spo-gigpo")]
)
def test_a_restored_algorithm_goes_on_as_the_saved_one(name, tmp_path):
    by_distance = name in ("t2spo", T2SPO_GIGPO)
    has_history = by_distance or name == "t2spo-graph"
    settings = SETTINGS * has_history + ["credit.gate_by=constant"] * by_distance
    first, second, rng = make_algorithm(name, settings), make_algorithm(name, settings), np.random.default_rng(0)
    first.save(tmp_path / "saved")
    second.restore(tmp_path / "saved")
    for _ in range(3):
        first.advantages(errands(rng))
    first.save(tmp_path / "saved")
    second.restore(tmp_path / "saved")
    found = first.advantages(batch := errands(rng))
    assert [len(each) for each in found] == [3] * 24
    np.testing.assert_array_equal(found, second.advantages(batch))
    assert first.metrics == second.metrics
    assert np.array_equal(found, make_algorithm(name, settings).advantages(batch)) != has_history
    assert first.advantages([]) == []


def test_a_folder_that_does_not_fit_is_refused(tmp_path):
    with pytest.raises(DataError, match="no saved algorithm"):
        make_algorithm("graph").restore(tmp_path)
    make_algorithm("grpo").save(tmp_path)
    with pytest.raises(ConfigError, match=r"saved with algorithm\.name=grpo"):
        make_algorithm("graph").restore(tmp_path)


def test_rewards_are_the_outcome_unless_feedback_says_otherwise():
    batch = [path("az", "failure", rewards=[reward], group="a") for reward in (0.2, 0.6)]
    assert np.concatenate(make_algorithm("rloo").advantages(batch)) == pytest.approx([-4, 4])
    assert not np.any(make_algorithm("rloo", ["algorithm.feedback=success"]).advantages(batch))


def test_a_seeded_history_predicts_in_the_first_round():
    algorithm, rng = make_algorithm("t2spo-graph", [*SETTINGS, "estimator.name=tabpfn"]), np.random.default_rng(0)
    algorithm.seed(errands(rng))
    algorithm.advantages(errands(rng))
    assert algorithm.metrics["estimator/correlation"] > 0.3


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("ppo", [], "needs a critic"),
        ("grpah", [], "use one of"),
        ("graph", "algorithm.options.gamma=0.9", "must be a list"),
        ("graph", ["algorithm.options.gamma=2"], "less than or equal to 1"),
        ("graph", ["learner.lr=1"], "learner.lr=1 is a setting of `t2spo train`"),
        ("graph", ["algorithm.kl=0"], "algorithm.kl is a setting"),
        ("t2spo", ["estimator.seed_episodes=run"], r"\.seed"),
    ],
)
def test_what_cannot_be_honoured_is_refused(name, overrides, message):
    with pytest.raises(ConfigError, match=message):
        make_algorithm(name, overrides)


@pytest.mark.parametrize(
    "fields",
    [
        {"commands": [["a"]]},
        {"commands": ["a", "b"]},
        {"deeds": [[], [1]]},
        {"keys": [1]},
        {"keys": [[], []]},
        {"rewards": [1, 2]},
        {"rewards": [np.nan]},
    ],
    ids=str,
)
def test_a_field_of_the_wrong_shape_is_named(fields):
    with pytest.raises(ValueError, match=f"{next(iter(fields))} must have"):
        path("az", **fields)


def test_each_option_of_the_estimator_is_honoured_or_refused():
    algorithm = make_algorithm("t2spo", ["estimator={name: knn, state_fields: [window]}"])
    algorithm.advantages([path("abc")])
    assert algorithm._memory.estimator.encoder.cached()[0] == ["", "a\n> b"]
    with pytest.raises(ConfigError, match="Give only one"):
        algorithm.advantages([replace(path("az"), states=[["text"]])])
    for key in ["seed_episodes=run", "threads=2", *["gpus=1"] * (not torch.cuda.is_available())]:
        with pytest.raises(ConfigError, match=f"estimator.{key.partition('=')[0]} is"):
            make_algorithm("t2spo", ["estimator.name=knn", f"estimator.{key}"])


@pytest.mark.slow
def test_it_imports_neither_ray_nor_an_encoder():
    code = "import sys, t2spo_ray; t2spo_ray.make_algorithm('t2spo-graph', ['estimator.name=tabpfn'])"
    check = "assert not {'ray', 'sentence_transformers'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", f"{code}; {check}"], check=True)
