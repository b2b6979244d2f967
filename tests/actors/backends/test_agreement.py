"""A run stops unless its engine samples from the policy that is being trained."""

import pytest
import safetensors.torch

from actors.driver import launch
from actors.rollout.engines.transformers_engine import TransformersEngine
from t2spo_ray.errors import ModelError
from t2spo_ray.runs.folder import RunFolder
from tests.commands import metrics
from tests.helpers import small


def train(policy, folder):
    options = ["run.ray=false", "run.rounds=3", "wandb.mode=disabled", "warmstart.steps=0", "algorithm.name=grpo"]
    launch.train(small(*options, "eval.every=0", "learner.lr=1e-2", f"model.name={policy}", f"run.dir={folder}"))


def losing(monkeypatch, is_lost):
    """Make the engine keep its own tensor wherever `is_lost(transfer, name)`. Transfers count from 0."""
    whole, transfers = TransformersEngine.load, []

    async def load(engine, buckets):
        async def damaged():
            async for bucket in buckets:
                weights = safetensors.torch.load(bucket)
                lost = [name for name in weights if is_lost(len(transfers), name)]
                yield safetensors.torch.save(weights | {name: engine._model.get_parameter(name).data for name in lost})

        await whole(engine, damaged())
        transfers.append(None)

    monkeypatch.setattr(TransformersEngine, "load", load)


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["", "layers.1.mlp.down_proj"], ids=["all", "one tensor"])
def test_a_transfer_that_changes_nothing_is_found_before_the_first_round(policy, tmp_path, monkeypatch, lost):
    losing(monkeypatch, lambda _, name: lost in name)
    with pytest.raises(ModelError, match=r"on a probe .* nats from the learner's .* did not arrive"):
        train(policy, tmp_path)
    assert not RunFolder(tmp_path).played("train")


@pytest.mark.slow
def test_a_gap_that_opens_later_saves_the_last_round_and_stops(policy, tmp_path, monkeypatch):
    losing(monkeypatch, lambda transfer, _: transfer > 0)
    with pytest.raises(ModelError, match=r"in round 2, .* nats from the learner's"):
        train(policy, tmp_path)
    assert RunFolder(tmp_path).latest().round == metrics(tmp_path)[-1]["round"] == 1
