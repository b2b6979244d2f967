"""Two ranks under FSDP2, in real processes, against one."""

import json
import os
import shutil
import socket
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from learner import logprobs
from learner.ranks import full_tensor
from t2spo_ray.modeling.policy import model_tensors
from t2spo_ray.runs.store.local import LocalStore
from t2spo_ray.types import CutOff
from tests.families import write_model
from tests.helpers import Learner, rows, small, steps

COMMON = ["algorithm.kl=0.1", "learner.microbatch_tokens=300", "learner.minibatch=1000"]
KINDS = {"full": [], "lora": ["learner.lora.rank=3"], "recompute": ["learner.recompute=true"]}
KINDS["reshard"] = ["learner.reshard=true"]
KINDS["ppo"] = ["algorithm.name=ppo", "algorithm.ppo.critic_lr=1e-4"]
CHOSEN = {"many": range(31), "unequal": range(3), "one row": range(1)}


def train(learner, played):
    episodes = [replace(e, steps=[replace(step, version=learner.version) for step in e.steps]) for e in played[:8]]
    episodes = [replace(e, cut_off=None if e.success else CutOff((), e.steps[0].whole_prompt)) for e in episodes]
    return learner.train(episodes, np.random.default_rng(learner.version).normal(size=len(steps(episodes))))


def measure(policy, played, folder, device="cpu"):
    """The same calls on every rank. A checkpoint by one rank is taken up, if there is one."""
    found, size = {}, dist.get_world_size() if dist.is_initialized() else 1
    for kind, options in KINDS.items():
        config, ours, theirs = small(*COMMON, *options), folder / f"{kind}-{size}", folder / f"{kind}-1"
        learner = Learner(policy, config, device)
        found[kind, "metrics"] = train(learner, played)
        learner.save(ours)
        found[kind, "saved"] = {name: weight.cpu().clone() for name, weight in learner.weights()}

        learner = Learner(policy, config, device)
        learner.restore(theirs, 1)
        batch = learner.prepare(rows(played)[:31], np.linspace(-1, 2, 31))
        for name, chosen in CHOSEN.items():
            learner.accumulate(batch, chosen)
            found[kind, name] = torch.cat([full_tensor(each.grad).ravel().cpu() for each in learner.policy.parameters])
            learner.policy.model.zero_grad()
        train(learner, played)
        found[kind, "resumed"] = {name: weight.cpu().clone() for name, weight in learner.weights()}
    for kind, options in {"plain": ["learner.reshard=true"], "bfloat16": ["model.dtype=bfloat16"]}.items():
        learner = Learner(policy, small(*COMMON, "algorithm.kl=0", *options), device)
        batch = learner.prepare(rows(played)[:62], np.linspace(-1, 2, 62))
        with Exchanged() as exchanged:
            learner.accumulate(batch, range(62))
        found[kind, "bytes"] = exchanged.bytes
        found[kind, "gradient"] = torch.cat(
            [full_tensor(each.grad).ravel().cpu() for each in learner.policy.parameters]
        )
    learner = Learner(policy, small(*COMMON, f"teacher.name={folder}/teacher"), device)
    found["teacher"] = torch.tensor(np.concatenate(learner.read(played[:3])["teacher"]))
    held = learner._readings["teacher"].model.parameters()
    found["teacher's share"] = sum((each.to_local() if size > 1 else each).numel() for each in held)
    return found


class Exchanged(TorchDispatchMode):
    """Counts the bytes of whole weights and gradients that pass between the ranks."""

    bytes = 0

    def __torch_dispatch__(self, operation, types, given=(), options=None):
        if "allgather" in operation.__name__ or "reduce_scatter" in operation.__name__:
            self.bytes += max(given[0].nbytes, given[1].nbytes)
        return operation(*given, **options or {})


def join_two_ranks(rank, folder, device):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/meeting", rank=rank, world_size=2)


def as_rank(rank, policy, played, folder, device):
    def write(store, name, content, whole=LocalStore.write):
        with (folder / f"written-{rank}.txt").open("a") as log:
            print(Path(store.location).name, len(content), file=log)
        whole(store, name, content)

    join_two_ranks(rank, folder, device)
    LocalStore.write = write
    logprobs.LOGITS_AT_ONCE = 2000
    torch.save(measure(policy, played, folder, device), folder / f"rank-{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpus(2))])
def both(request, policy, played, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    teacher = Learner(policy, small(*COMMON, "learner.lr=1e-2"))
    train(teacher, played)
    teacher.policy.save_merged(shutil.copytree(policy, folder / "teacher"))
    one = measure(policy, played, folder, request.param)
    torch.multiprocessing.spawn(as_rank, (policy, played, folder, request.param), nprocs=2)
    return one, torch.load(folder / "rank-0.pt"), folder


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("chosen", CHOSEN)
def test_two_ranks_give_one_ranks_gradient(both, kind, chosen):
    """verl#5625. With three rows one rank has twice the other's, and with one it has them all."""
    one, two, _ = both
    assert one[kind, chosen].norm() > 1e-3
    torch.testing.assert_close(two[kind, chosen], one[kind, chosen], atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_two_ranks_make_one_ranks_update_also_from_its_checkpoint(both, kind):
    one, two, _ = both
    assert two[kind, "metrics"] == pytest.approx(one[kind, "metrics"], abs=1e-5, rel=1e-4)
    for stage in ("saved", "resumed"):
        torch.testing.assert_close(two[kind, stage], one[kind, stage], atol=5e-5, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_one_rank_goes_on_from_the_checkpoint_of_two(both, policy, played, kind):
    one, two, folder = both
    learner = Learner(policy, small(*COMMON, *KINDS[kind]))
    learner.restore(folder / f"{kind}-2", 1)
    torch.testing.assert_close(dict(learner.weights()), two[kind, "saved"], atol=1e-7, rtol=0)
    train(learner, played)
    torch.testing.assert_close(dict(learner.weights()), one[kind, "resumed"], atol=5e-5, rtol=0)
    assert "FSDP" not in "".join(path.read_text() for path in (folder / f"{kind}-2").glob("*.json"))


def test_two_ranks_each_hold_half_of_a_teacher_and_read_as_one(both):
    one, two, _ = both
    torch.testing.assert_close(two["teacher"], one["teacher"], atol=1e-4, rtol=0)
    assert two["teacher's share"] == pytest.approx(one["teacher's share"] / 2, rel=0.02)


@pytest.mark.parametrize("kind", ["full", "ppo"])
def test_each_rank_writes_its_share_of_a_checkpoint(both, kind):
    folder = both[2]
    whole = sum(file.stat().st_size for file in (folder / f"{kind}-2").rglob("*.safetensors"))
    for rank in range(2):
        lines = map(str.split, (folder / f"written-{rank}.txt").read_text().splitlines())
        assert 0.35 < sum(int(size) for name, size in lines if name == f"{kind}-2") / whole < 0.65


@pytest.mark.parametrize("family", ["Qwen2.5", "Mixtral", "Gemma 3 from 4B"])
def test_a_model_in_several_files_loads_in_transformers(tmp_path, monkeypatch, family):
    monkeypatch.setattr("learner.shards.FILE_BYTES", 50_000)
    write_model(family, tmp_path / "start")
    learner = Learner(tmp_path / "start", small())
    learner.save(tmp_path / "saved")
    index = json.loads((tmp_path / "saved/model.safetensors.index.json").read_text())["weight_map"]
    files = [*(tmp_path / "saved").glob("*.safetensors")]
    assert len(files) > 3 and index == {name: file.name for file in files for name in load_file(file)}
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(model_tensors(loaded), dict(learner.weights()), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_a_restored_learner_equals_one_that_never_stopped(policy, played, tmp_path, kind):
    steady, restored = (Learner(policy, small(*COMMON, *KINDS[kind])) for _ in range(2))
    train(steady, played)
    steady.save(tmp_path)
    restored.restore(tmp_path, 1)
    assert train(restored, played) == train(steady, played)
    torch.testing.assert_close(dict(restored.weights()), dict(steady.weights()), atol=0, rtol=0)


def test_in_bfloat16_a_minibatch_gathers_and_reduces_once_and_keeps_its_gradient(both):
    one, two, _ = both
    parameters = len(one["plain", "gradient"])
    assert two["bfloat16", "bytes"] == pytest.approx((2 + 4) * parameters, rel=0.01)
    assert two["plain", "bytes"] >= 4 * two["bfloat16", "bytes"]
    for found in (one, two):
        assert (found["bfloat16", "gradient"] - one["plain", "gradient"]).norm() < 0.1 * one["plain", "gradient"].norm()
