"""What the learner keeps for the backward pass."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.torch_version import TorchVersion
from torch.utils.flop_counter import FlopCounterMode

from learner import logprobs
from learner import model as trainable_model
from learner.activations import recompute_gates
from learner.batching import Row
from learner.footprint import Footprint
from learner.logprobs import ForwardPass
from t2spo_ray.config.loading import load_config
from t2spo_ray.method.registry import algorithm_needs
from t2spo_ray.modeling import attention
from t2spo_ray.modeling.packing import ARCHITECTURES, enable_packing
from t2spo_ray.prompt import Prompt
from tests.families import write_model
from tests.helpers import Learner, row_of, small
from tests.learner.test_fast_paths import CPU, model
from tests.learner.test_update import gradient, noise


def bytes_kept(run):
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        result = run()
    return sum(kept.values()), result


@pytest.mark.parametrize("kind", ARCHITECTURES)
@pytest.mark.parametrize("packed", [True, False])
@settings(max_examples=4)
@given(st.integers(0, 99), st.integers(1, 40))
def test_recomputed_gates_change_no_value_and_no_gradient(kind, packed, seed, chunk):
    rng, found = np.random.default_rng(seed), []
    batch = [row_of(*(rng.integers(300, size=rng.integers(1, 9), dtype=np.int32) for _ in "ab")) for _ in range(3)]
    for savings in ([], [recompute_gates]):
        network = model(kind)
        for change in (enable_packing, *savings):
            change(network)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(logprobs, "POSITIONS_AT_ONCE", chunk)
            values = torch.cat(ForwardPass(CPU, torch.float32, packed).replies(network, batch, 0.7))
        values.mean().backward()
        found.append((values, gradient(network.parameters())))
    torch.testing.assert_close(*found, atol=2e-5, rtol=1e-3)


def test_recomputing_gates_drops_two_wide_tensors_a_block_and_repeats_no_matrix_product():
    found, tokens, inner = [], torch.arange(50)[None], 500
    for recomputes in (False, True):
        network = model("qwen2", intermediate_size=inner)
        if recomputes:
            recompute_gates(network)
        kept, logits = bytes_kept(lambda network=network: network(tokens).logits)
        with FlopCounterMode(display=False) as backward:
            logits.sum().backward()
        found.append((kept, backward.get_total_flops()))
    (plain, plain_work), (lean, lean_work) = found
    weight = network.model.layers[0].mlp.down_proj.weight.nbytes  # it is there anyway, but now goes uncounted
    assert plain - lean == 2 * (2 * tokens.numel() * inner * 4 + weight) and lean_work == plain_work > 0


WIDER = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "head_dim": 64}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "shape", "rank"),
    [
        ("Qwen2.5", {}, 0),
        ("Qwen2.5", {}, 4),
        ("Gemma 3 from 4B", {}, 0),
        ("Mixtral", {}, 0),
        ("Qwen3-MoE", {"num_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": 96}, 0),
        ("Qwen3.5", {"linear_num_value_heads": 4}, 0),
    ],
)
def test_the_estimate_of_activations_is_near_what_autograd_keeps(tmp_path, monkeypatch, family, shape, rank):
    monkeypatch.setattr(attention, "LONG_PATH", 1 << 30)  # attention as on a GPU, which the estimate is for
    write_model(family, tmp_path, **WIDER | shape)
    options = ["learner.microbatch_tokens=1600", "rollout.max_prompt_tokens=500", f"learner.lora.rank={rank}"]
    config = load_config("laptop", options)
    trainable = Learner(tmp_path, config).policy
    replies = np.random.default_rng(0).integers(300, size=(4, 400), dtype=np.int32)
    batch = [Row(Prompt(each[:1]), each) for each in replies]
    kept, _ = bytes_kept(lambda: trainable.forward.replies(trainable.model, batch, 1))
    estimate = (
        Footprint.of(0, trainable.model.config, config, algorithm_needs(config)).activations
        - 16 * logprobs.LOGITS_AT_ONCE
    )
    assert 0.8 < estimate / kept < 1.4


@pytest.mark.parametrize(
    ("family", "options"), [("Gemma 2", []), ("Mixtral", []), ("Qwen2.5", ["model.packing=false"])]
)
def test_the_estimate_counts_a_score_matrix_that_attention_builds_whole(tmp_path, monkeypatch, family, options):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.13.0"))
    write_model(family, tmp_path, max_position_embeddings=2048)
    config = load_config("laptop", ["rollout={max_prompt_tokens: 1, max_reply_tokens: 1999}", *options])
    trainable = Learner(tmp_path, config).policy
    reply = np.random.default_rng(0).integers(300, size=1999, dtype=np.int32)
    with sdpa_kernel(SDPBackend.MATH):  # which a GPU falls back to for grouped-query attention in float32
        kept, _ = bytes_kept(lambda: trainable.forward.replies(trainable.model, [Row(Prompt(reply[:1]), reply)], 1))
    footprint = Footprint.of(0, trainable.model.config, config, algorithm_needs(config))
    chunk_of_logits = 16 * logprobs.LOGITS_AT_ONCE * logprobs.can_fuse_head(trainable.model.config)
    assert 0.8 < (footprint.activations - chunk_of_logits) / kept < 1.4


@pytest.mark.parametrize("options", [[], ["learner.lora.rank=2"]], ids=str)
def test_only_a_pass_that_would_not_fit_is_recomputed_and_the_gradient_is_the_same(tmp_path, monkeypatch, options):
    model("qwen2").save_pretrained(tmp_path)
    rng, found = np.random.default_rng(0), []
    batch = [row_of(np.full(size, at, np.int32), rng.integers(300, size=5)) for at, size in enumerate([20, 90, 20])]
    for kept in (np.inf, 50):
        monkeypatch.setattr(trainable_model, "_savings_needed", lambda *_, kept=kept: (kept, False))
        learner = Learner(tmp_path, small("learner.microbatch_tokens=30", *options))
        prepared, seen = learner.prepare(batch, noise(3)), []
        norm = next(each for name, each in learner.policy.model.named_modules() if name.endswith("input_layernorm"))
        norm.register_forward_pre_hook(lambda _, given, seen=seen: seen.append(given[0].shape[1]))
        learner.accumulate(prepared, range(3))
        found.append(gradient(learner.policy.parameters))
        assert seen == ([24, 94, 94, 24] if kept == 50 else [24, 94, 24])
    torch.testing.assert_close(*found)
