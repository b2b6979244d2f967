"""The history, the snapshot and the memory, with the real encoder and the real tabpfn package."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tabpfn.architectures import tabpfn_v2

from t2spo_ray.config import Config, EstimatorConfig
from t2spo_ray.errors import ConfigError, ModelError
from t2spo_ray.method.estimator.checkpoint import NAMED, fetch_checkpoint
from t2spo_ray.method.estimator.encoder import Encoder
from t2spo_ray.method.estimator.features import pre_action_states
from t2spo_ray.method.estimator.history import History
from t2spo_ray.method.estimator.reductions import Projection
from t2spo_ray.method.estimator.snapshot import MAX_DISTANCE, Snapshot
from t2spo_ray.method.estimator.tabpfn_regressor import TabPFN
from t2spo_ray.method.t2spo import NOISE_FLOOR
from t2spo_ray.modeling.hub import fetch_encoder
from tests.helpers import BARE, distances, episode


def settings(**changes):
    return EstimatorConfig(**{"checkpoint": "mini-pfn", "min_support": 8, "features": "encoder"} | changes)


@pytest.fixture(scope="module")
def regressor():
    return TabPFN(fetch_checkpoint(settings()).path)


def table(lengths, seed, round=1):
    """Episodes, and features in which a few columns hint at the steps left."""
    rng = np.random.default_rng(seed)
    left = np.concatenate([np.arange(length, 0, -1) for length in lengths])
    index = np.concatenate([np.arange(length) for length in lengths])
    text = np.hstack([left[:, None] + rng.normal(0, 0.3, (len(left), 6)), rng.normal(size=(len(left), 40))])
    return [episode(length) for length in lengths], np.column_stack([text, index, np.full(len(left), round)]), left


def history(lengths, seed=0):
    return History(4096).admit(*table(lengths, seed)[:2])


def test_the_defaults_are_the_reproductions():
    config = Config()
    assert (config.estimator.capacity, config.estimator.svd_dims, MAX_DISTANCE) == (4096, 32, 100)
    assert BARE.model_dump() == {
        "gamma": 1,
        "weight": 1,
        "clip": 3,
        "gate": 1,
        "gate_by": "constant",
    }
    assert (config.algorithm.clip, config.estimator.checkpoint) == (0.2, "mini-pfn")
    assert "TabPFN-v2-reg@4972a65a1b30806315c6f92499959ffbfc69a673/tabpfn-v2-regressor.ckpt" in NAMED["tabpfn-v2"][0]


EPISODE = st.tuples(st.integers(1, 6), st.sampled_from(["success", "failure", "truncated"]))


@given(st.lists(st.lists(EPISODE, min_size=1, max_size=4), max_size=5), st.integers(1, 20))
def test_history_keeps_the_latest_rows_of_successes_labelled_with_steps_left(batches, capacity):
    kept, expected, count = History(capacity), [], 0
    for batch in batches:
        first = count
        for length, ending in batch:
            expected += [(count + t, length - t) for t in range(length) if ending == "success"]
            count += length
        kept = kept.admit([episode(*item) for item in batch], np.arange(first, count, dtype=float)[:, None])
    assert list(zip(kept.features.ravel(), kept.labels, strict=True)) == expected[-capacity:]


@pytest.mark.parametrize(
    ("item", "value", "cause"),
    [(episode(1), np.nan, "not finite"), (episode(1), np.inf, "not finite"), (episode(1, held_out=True), 0, "evalu")],
)
def test_history_refuses_a_bad_batch_whole(item, value, cause):
    with pytest.raises(ValueError, match=cause):
        History(10).admit([episode(1), item], np.array([[0.0], [value]]))


def test_a_snapshot_learns_the_steps_left(regressor):
    support, config = history([3, 5, 8, 10] * 12), settings()
    _, queries, left = table([4, 9, 7], seed=1, round=2)
    assert Projection(support.features, 32)(queries).shape == (20, 32)
    error = np.abs(Snapshot(support, regressor, config).predict(queries) - left).mean()
    assert error < 0.5 * np.abs(support.labels.mean() - left).mean()


def test_a_snapshot_is_frozen(regressor):
    support, queries = history([3, 5, 8] * 6), table([6], seed=1)[1]
    snapshot = Snapshot(support, regressor, settings())
    before = snapshot.predict(queries)
    support.features[:], support.labels[:] = support.features[::-1] + 1, support.labels + 5
    support = support.admit(*table([20] * 3, seed=2)[:2])
    later = Snapshot(support, regressor, settings())
    assert np.abs(later.predict(queries) - before).max() > 1
    assert snapshot.predict(queries).tolist() == before.tolist()


def test_a_prediction_does_not_depend_on_its_batch(regressor):
    snapshot, queries = Snapshot(history([3, 5, 8] * 10), regressor, settings()), table([6], seed=1)[1]
    alone = np.concatenate([snapshot.predict(query[None]) for query in queries])
    strangers = np.vstack([table([30] * 70, seed=3)[1] * 50, np.full(48, np.nan)])
    among = snapshot.predict(np.vstack([strangers, queries]))
    assert np.isnan(among).tolist() == [False] * 2100 + [True] + [False] * 6
    assert np.abs(among[-6:] - alone).max() < NOISE_FLOOR / 10


def test_a_later_round_is_a_number_and_no_unknown_category(regressor):
    support = History(4096)
    for round in (1, 2):
        support = support.admit(*table([5] * 20, seed=round, round=round)[:2])
    model = regressor.condition(support.features[:, -4:], support.labels)
    assert {feature.modality.name for feature in model.inferred_feature_schema_.features} == {"NUMERICAL"}


def test_predictions_are_clipped(regressor):
    snapshot = Snapshot(history([10] * 10), regressor, settings(), bounds=(0, 4))
    distance = snapshot.predict(table([10], seed=1)[1])
    assert distance.max() == 4
    assert 0 <= distance.min() < 3


def test_a_column_of_rounding_errors_is_not_scaled_up():
    support = history([5] * 10).features
    support[:, 10] = np.random.default_rng(0).normal(0, 1e-10, 50)
    project, query = Projection(support, 32), support[:1].copy()
    query[:, 10] += 1e-6
    assert project(query) == pytest.approx(project(support[:1]), abs=1e-4)


def test_no_more_components_than_the_support_has():
    support = np.tile(history([3]).features, (20, 1))
    assert Projection(support, 32)(support).shape == (60, 2)


def test_a_batch_is_scored_before_its_successes_are_admitted():
    memory, fresh = distances(settings(), BARE), distances(settings(), BARE)
    first = [episode(4), episode(3), episode(9, "truncated")]
    for batch in (first, [episode(5, round=2)]):  # 0 and then 7 rows of support; 8 are needed
        scores = memory.score(batch)
        assert not (scores.credit.any() or scores.mask.any())
        fresh.score(batch)
    assert len(memory.history) == 12

    # Had these long successes been admitted first, they would have moved their own distances.
    won, cut = memory.score([episode(30, round=3)]), fresh.score([episode(30, "truncated", round=3)])
    assert won.credit.any()
    assert won.distance.tolist() == cut.distance.tolist()
    assert (len(memory.history), len(fresh.history)) == (42, 12)
    later = [episode(30, "truncated", round=4)]
    assert memory.score(later).distance.mean() > fresh.score(later).distance.mean() + 3


@pytest.mark.parametrize("groups", [range(10), [0] * 10], ids=["varied", "identical"])
def test_a_history_of_one_step_successes_gives_finite_credit(groups):
    """TabPFN#246"""
    memory = distances(settings(), BARE)
    memory.score([episode(1, group=group) for group in groups])
    scores = memory.score([episode(4, round=2)])
    assert scores.distance == pytest.approx([1] * 4)
    assert scores.credit == pytest.approx([0, 0, 0, 2])


def test_the_encoder_encodes_each_text_once_and_its_cache_is_bounded():
    encoder = Encoder(fetch_encoder(settings()).folder, cache_size=2)
    first = encoder.encode(["a mug", "a pen", "a mug", "a cd"])
    assert (encoder.encoded, first.shape) == (3, (4, 384))
    assert encoder.encode(["a cd", "a pen"]).tolist() == first[[3, 1]].tolist()
    assert encoder.encoded == 3
    assert encoder.encode(["a mug"])[0] == pytest.approx(first[0], abs=1e-5)
    assert encoder.encoded == 4


def test_features_are_the_fields_then_the_step_and_the_round():
    encoder = Encoder(fetch_encoder(settings()).folder, cache_size=99)
    features = encoder.rows(pre_action_states([episode(2, round=7), episode(1, round=7)]))
    assert features[:, -2:].tolist() == [[0, 7], [1, 7], [0, 7]]
    assert features[1, :-2].tolist() == encoder.encode(["task 0", "You see 1 doors."]).ravel().tolist()


def test_a_checkpoint_is_verified_before_tabpfn_sees_it(tmp_path):
    source, digest = NAMED["mini-pfn"]
    copy = shutil.copy(source, tmp_path / "copy.safetensors")
    assert "not a Prior Labs model" in fetch_checkpoint(settings(checkpoint=str(copy), sha256=digest)).maker
    copy.write_bytes(copy.read_bytes()[:-100])
    with pytest.raises(ModelError, match=f"not {digest}"):
        fetch_checkpoint(settings(checkpoint=str(copy), sha256=digest))
    with pytest.raises(ModelError, match=r"estimator\.checkpoint: cannot load"):
        TabPFN(copy)
    with pytest.raises(ModelError, match="there is no file"):  # tabpfn would download a file of this name
        fetch_checkpoint(settings(checkpoint=str(tmp_path / "tabpfn-v2-regressor.ckpt")))
    with pytest.raises(ConfigError, match="pin a hub file"):
        fetch_checkpoint(settings(checkpoint="hf://Prior-Labs/TabPFN-v2-reg@main/tabpfn-v2-regressor.ckpt"))


def test_a_checkpoint_loads_through_a_link_as_in_the_hubs_cache(tmp_path):
    blob = shutil.copy(NAMED["mini-pfn"][0], tmp_path / "0123abcd")
    (link := tmp_path / "model.safetensors").symlink_to(blob)
    assert Snapshot(history([4] * 5), TabPFN(link), settings()).predict(table([3], seed=1)[1]).min() > 0


@pytest.mark.slow
def test_tabpfn_v2s_format_and_preprocessing_keep_rounding_small(tmp_path):
    """v2's architecture with random weights: it says nothing of accuracy, but takes the official file's path."""
    shape = {"emsize": 32, "nlayers": 2, "nhead": 2, "max_num_classes": 0, "num_buckets": 64}
    torch.manual_seed(0)
    weights = tabpfn_v2.get_architecture(tabpfn_v2.parse_config(shape)[0]).state_dict()
    weights = {name: 0.2 * torch.randn_like(weight) for name, weight in weights.items()}
    weights |= {"criterion.borders": torch.linspace(-3, 3, 65), "criterion.losses_per_bucket": torch.zeros(64)}
    torch.save({"state_dict": weights, "config": shape}, tmp_path / "v2.ckpt")

    support = history([3, 5, 8] * 70)
    support.features[:, :-2] = support.features[np.arange(len(support)) % 40, :-2]  # states recur, as in real games
    snapshot = Snapshot(support, TabPFN(tmp_path / "v2.ckpt", ensemble=2), settings())
    together = snapshot.predict(support.features)[:8]
    alone = np.concatenate([snapshot.predict(query[None]) for query in support.features[:8]])
    assert np.abs(alone - together).max() < 1e-4 < np.ptp(together) / 10


@pytest.mark.parametrize(("key", "value"), [("history_rows", 10_001), ("svd_dims", 499)])
def test_more_than_a_checkpoint_was_made_for_is_refused_at_once(key, value):
    with pytest.raises(ConfigError, match=f"estimator.{key} is {value}, and mini-pfn is made for at most"):
        distances(settings(**{key: value}), BARE)
