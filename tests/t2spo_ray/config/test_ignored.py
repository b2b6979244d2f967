"""No key is accepted and then ignored, and `override` means what an override to `load_config` means."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from t2spo_ray import make_algorithm
from t2spo_ray.config import Config
from t2spo_ray.config.loading import dump_config, load_config, override
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.registry import ignored_keys, refuse_ignored_keys
from t2spo_ray.studies.grid import grid
from tests.helpers import ON_REWARDS

READERS = {
    "credit.weight=0": {"t2spo", "t2spo-ppo"},
    "estimator.min_support=8": {"t2spo", "t2spo-ppo", "t2spo-gae", "t2spo-graph"},
    "estimator.checkpoint=mini-pfn": {"t2spo", "t2spo-ppo"},
    "estimator.svd_dims=8": {"t2spo", "t2spo-ppo"},
    "estimator.neighbours=3": set(),
    "algorithm.gigpo.weight=2": {"gigpo"},
    "algorithm.ppo.lam=0.5": {"ppo", "t2spo-ppo"},
    "algorithm.loss_mean=steps": {*ON_REWARDS} - {"ppo", "t2spo-ppo"},
    "algorithm.normalize_over=steps": {*ON_REWARDS} - {"ppo", "t2spo-ppo", "rloo"},
    "estimator.threads=1": {*ON_REWARDS},
}


@pytest.mark.parametrize("setting", READERS)
def test_a_key_is_refused_by_every_algorithm_that_does_not_read_it(setting):
    accepted = {name for name in ON_REWARDS if not ignored_keys(load_config(None, [f"algorithm.name={name}", setting]))}
    assert accepted == READERS[setting]


def test_the_refusal_names_the_key_and_what_to_set():
    with pytest.raises(ConfigError, match=r"credit\.weight would have no effect.*algorithm\.options\.weight"):
        make_algorithm("t2spo-gae", ["credit.weight=0"])
    with pytest.raises(ConfigError, match=r"Set estimator\.name=tabpfn too"):
        refuse_ignored_keys(Config(estimator={"checkpoint": "tabpfn-v2"}))


def test_a_recipes_keys_do_not_stand_in_the_way_of_a_baseline(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("extends: alfworld-1.5b\ncredit.weight: 1")
    assert not ignored_keys(load_config(file, ["algorithm.name=grpo"]))
    file.write_text("credit.weight: 1")
    assert [*ignored_keys(load_config(file, ["algorithm.name=t2spo-gae"]))] == ["credit.weight"]
    file.write_bytes(dump_config(load_config("quickstart", ["algorithm.name=grpo"])))
    assert not ignored_keys(load_config(file))


def test_a_sweep_gives_each_algorithm_only_its_own_keys():
    points = grid("quickstart", ["algorithm.name=grpo,t2spo", "credit.weight=0.5,1"])
    assert [point.overrides[1:] for point in points] == [(), ("credit.weight=0.5",), ("credit.weight=1",)]
    assert all(ignored_keys(each.config) for each in grid("quickstart", ["algorithm.name=grpo,rloo", "credit.clip=1"]))


SETTINGS = ["env.reward=r.py:f", "env.reward=null", "env.tasks.train=a.csv", "env.tasks.train=null", "env.name=e.py"]
SETTINGS += ["estimator.checkpoint=tabpfn-v2", "credit.clip=2", "algorithm.options.lam=1", "env.mix.a.name=recall"]


@given(*[st.lists(st.sampled_from(SETTINGS), max_size=3)] * 2, st.booleans())
def test_overrides_mean_the_same_now_or_later(first, later, has_reward):
    def outcome(load):
        try:
            return load()
        except ConfigError as error:
            return str(error)

    first = ["env.reward=r.py:f", "env.tasks.train=a.csv"] * has_reward + first
    if isinstance(start := outcome(lambda: load_config("agent", first)), Config):
        assert outcome(lambda: override(start, later)) == outcome(lambda: load_config("agent", first + later))


def test_an_override_keeps_what_model_copy_changed():
    config = load_config("chat")
    changed = config.model_copy(update={"run": config.run.model_copy(update={"seed": 7})})
    assert override(changed, ["run.rounds=1"]).run.seed == 7


@pytest.mark.parametrize("last", ["[*a8, *a8]", "&self [*self]"])
def test_anchors_that_multiply_are_refused(tmp_path, last):
    lines = [f"  a{at}: &a{at} [{', '.join([f'*a{at - 1}' if at else 'x'] * 9)}]" for at in range(9) if "a8" in last]
    (file := tmp_path / "mine.yaml").write_text("\n".join(["env.name: e.py", "env.options:", *lines, f"  z: {last}"]))
    with pytest.raises(ConfigError, match="over 65,536 values"):
        load_config(file)


def test_ordinary_anchors_and_merges_are_read(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("rollout: &small {threads: 1}\nlearner:\n  <<: *small\n  lr:\t1e-3")
    assert (load_config(file).learner.threads, load_config(file).learner.lr) == (1, 1e-3)
