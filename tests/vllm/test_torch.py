"""The learner under the torch that the `vllm` extra installs. `scripts/test-vllm` runs these."""

import gc
from importlib import metadata

import numpy as np
import pytest
import torch

from t2spo_ray.types import Reply
from tests.families import update, write_model
from tests.helpers import Learner
from tests.learner.test_families import LONG, PROMPTS, settings
from tests.learner.test_ranks import join_two_ranks

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not any(metadata.distributions(name="vllm")), reason="the official vLLM is not installed"),
]


def as_rank(rank, folder, expected):
    join_two_ranks(rank, folder, "cpu")
    for (family, lora), weights in expected.items():
        learner = trained_for_vllm(folder / family, lora)
        torch.testing.assert_close(dict(learner.weights()), weights, atol=5e-4, rtol=0)
        announced = [(name, each.shape, each.dtype) for name, each in learner.policy.meta_weights(torch.float32)]
        assert announced == [(name, each.shape, each.dtype) for name, each in weights.items()]
    torch.distributed.destroy_process_group()


def trained_for_vllm(folder, rank):
    learner = Learner(folder, settings(folder, "rollout.engine=vllm", f"learner.lora.rank={rank}"))
    update(learner, PROMPTS, [Reply(LONG[:4], np.zeros(4, np.float32))] * len(PROMPTS))
    return learner


def test_two_ranks_send_what_one_does_with_experts_and_recurrent_layers(tmp_path):
    cases = [("Qwen2.5", 0), ("Mixtral", 0), ("Qwen3-MoE", 2), ("Qwen3.5", 0), ("Gemma 3 from 4B", 2)]
    for family, _ in cases:
        write_model(family, tmp_path / family)
    expected = {(family, rank): dict(trained_for_vllm(tmp_path / family, rank).weights()) for family, rank in cases}
    assert "model.layers.1.block_sparse_moe.experts.3.w3.weight" in expected["Mixtral", 0]
    gc.freeze()  # a fork that collected an earlier test's Gloo group would wait for ever on threads that it lacks
    try:
        torch.multiprocessing.start_processes(as_rank, (tmp_path, expected), nprocs=2, start_method="fork")
    finally:
        gc.unfreeze()
