"""`learner.compile`, against the learner without it. Only the real compiler shows what its kernels assume."""

import shutil

import numpy as np
import pytest
import torch
from torch import distributed as dist

from benchmarks.round import LONG_SUM
from learner.ranks import full_tensor
from t2spo_ray.modeling import attention
from t2spo_ray.types import Reply
from tests.families import update
from tests.helpers import Learner, row_of, rows, small
from tests.learner import test_fast_paths
from tests.learner.test_ranks import join_two_ranks
from tests.learner.test_update import disturb, gradient, noise

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="torch's compiler needs a C++ compiler")

SHAPES = [(3, 9, 4), (1, 9, 4), (2, 2, 2), (64, 61, 3), (5, 700, 1), (2, 2000, 30), (9, 5, 150)]
"""Rows, and the tokens of each one's prompt and reply."""


def batches(shapes=SHAPES):
    rng = np.random.default_rng(0)
    for count, *sizes in shapes:
        yield [row_of(*(rng.integers(20, size=size, dtype=np.int32) for size in sizes)) for _ in range(count)]


def learners(policy, device, *options):
    return [Learner(policy, small("algorithm.kl=0.1", f"learner.compile={on}", *options), device) for on in (0, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpus(1))])
def test_the_first_packs_kernels_serve_all_shapes_and_give_the_plain_gradient(policy, played, monkeypatch, device):
    compile, graphs, counts = torch.compile, [], []

    def backend(graph, inputs):
        kernels = torch._dynamo.lookup_backend("inductor")(graph, inputs)
        graphs.append(graph)  # only once it is compiled: how many attempts torch abandons depends on its disk cache
        return kernels

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda f, **more: compile(f, backend=backend, **more))
    plain, compiled = learners(policy, device, "learner.microbatch_tokens=8192")
    disturb(plain.policy.parameters)
    compiled.policy.assign(plain.policy.trained())
    for batch in [rows(played)[:20], *batches([(3, LONG_SUM // 2, 5), *SHAPES, (16, 400, 100), (1, 2, 1)])]:
        for learner in (plain, compiled):
            learner.accumulate(learner.prepare(batch, noise(len(batch))), range(len(batch)))
        found = [gradient(learner.policy.parameters) for learner in (plain, compiled)]
        torch.testing.assert_close(*found, atol=1e-5, rtol=1e-3)
        counts.append(len(graphs))
    assert 0 < counts[1 if device == "cpu" else 0] == counts[-2] <= 18  # a block's parts and the head, for each pass
    assert counts[-1] <= counts[-2] + 2  # torch gives a size of 1 its own code


AS_7B = ["model.dtype=bfloat16", "learner={compile: true, recompute: true, reshard: true}"]
TRAINING = ["algorithm.kl=0.1", "learner={lr: 1e-4, microbatch_tokens: 300}"]


def gradients(learner):
    found = []
    for batch in batches():
        learner.accumulate(learner.prepare(batch, noise(len(batch))), range(len(batch)))
        found.append(torch.cat([full_tensor(each.grad).ravel().cpu() for each in learner.policy.parameters]))
        for each in learner.policy.parameters:
            each.grad = None
    return found


def train(learner):
    (batch,) = batches([(8, 40, 6)])
    update(learner, [row.prompt for row in batch], [Reply(row.reply, np.zeros(6, np.float32)) for row in batch])
    return torch.cat([weight.ravel().cpu() for _, weight in learner.policy.weights(torch.float32)])


def as_rank(rank, folder, device):
    join_two_ranks(rank, folder, device)
    attention.LONG_PATH = 1 << 30  # torch's kernel, as on a GPU
    steady, resumed = (Learner(folder / "start", small(*TRAINING, *AS_7B), device) for _ in range(2))
    with torch.compiler.config.patch(fail_on_recompile_limit_hit=True):
        found = {"gradients": gradients(steady), "first": train(steady)}
        steady.save(folder / "saved")
        resumed.restore(folder / "saved", 1)
        found |= {"second": train(steady), "resumed": train(resumed)}
    torch.save(found, folder / f"rank-{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpus(2))])
def test_the_7b_recipes_learner_on_two_ranks_agrees_with_one_plain_rank_and_resumes(tmp_path, device):
    """The model has more blocks than torch allows variants of a function, so they must share their graphs."""
    shape = {"num_hidden_layers": 9, "num_key_value_heads": 1, "initializer_range": 0.02}
    test_fast_paths.model("qwen2", **shape).save_pretrained(tmp_path / "start")
    torch.multiprocessing.spawn(as_rank, (tmp_path, device), nprocs=2)
    two = torch.load(tmp_path / "rank-0.pt")

    plain = Learner(tmp_path / "start", small(*TRAINING, "model.packing=false"), device)
    for ours, expected in zip(two["gradients"], gradients(plain), strict=True):
        assert (ours - expected).norm() < 0.05 * expected.norm()  # bfloat16 has 8 bits
    start = torch.cat([weight.ravel().cpu() for _, weight in plain.weights()])
    for stage in ("first", "second"):
        assert torch.cosine_similarity(two[stage] - start, train(plain) - start, dim=0) > 0.95
    # Without Adam's moments, the second step would be about as far off as it is long.
    assert (two["resumed"] - two["second"]).norm() <= (device == "cuda") * 0.1 * (two["second"] - two["first"]).norm()
