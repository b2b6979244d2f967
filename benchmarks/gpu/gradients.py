"""The learner's gradient with each fast path, against that of plain transformers and autograd in float32.

A parameter's error is `norm(gradient - plain) / norm(plain)`, and every parameter has to be within its limit. In
bfloat16 that limit is a multiple of the error that plain transformers itself makes in bfloat16.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from benchmarks.gpu.inputs import Setup, random_episodes
from benchmarks.gpu.runner import CheckFailed
from learner.batching import Row
from learner.update import PreparedBatch
from t2spo_ray.types import steps_of

FLOAT32_LIMIT = 1e-3
BFLOAT16_FACTOR = 3

BASE = {
    "model.dtype": "float32",
    "model.packing": False,
    "learner.recompute": False,
    "learner.compile": False,
    # With the recipe's small coefficients, a wrong gradient of these terms would pass for rounding.
    "algorithm.kl": 0.5,
    "algorithm.entropy": 1.0,
}
_PACKING = {"model.packing": True}
_CHECKPOINTING = {"learner.recompute": True}
_COMPILE = {"learner.compile": True}
_BFLOAT16 = {"model.dtype": "bfloat16"}
VARIANTS: dict[str, Mapping[str, object]] = {
    "padded": {},
    "checkpointing": _CHECKPOINTING,
    "packing": _PACKING,
    "bfloat16": _BFLOAT16,
    "bfloat16+packing": {**_BFLOAT16, **_PACKING},
    "bfloat16+packing+checkpointing": {**_BFLOAT16, **_PACKING, **_CHECKPOINTING},
    "bfloat16+packing+compile": {**_BFLOAT16, **_PACKING, **_COMPILE},
    "packing+compile": _PACKING | _COMPILE,
}
"""Settings over `BASE`. Two fast paths have no setting: all variants have the fused head, and in full training all
without gradient checkpointing recompute the MLP's gates. So `padded` checks both, and `checkpointing` only the head.
On a GPU, `packing` attends path by path, and `bfloat16+packing` in one call of variable-length FlashAttention. The rows
share prefixes of 86 tokens or more, so both have fewer queries than keys."""

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Baseline:
    """A batch, and what plain transformers makes of it."""

    batch: PreparedBatch
    adapters: Tensors
    """LoRA's weights. They are all random, since peft's zeros in B would leave A without a gradient."""
    gradient: Tensors
    bfloat16_errors: dict[str, float]


_baselines: dict[int, Baseline] = {}
"""Those that this process has computed, by LoRA's rank."""


def check_gradient(setup: Setup, settings: Mapping[str, object]) -> Iterator[str]:
    """Compare the gradient of a mini-batch under these settings with the plain one."""
    budget = setup.recipe.learner.microbatch_tokens // 2  # for several micro-batches
    setup = setup.shallow().with_settings({**BASE, "learner.microbatch_tokens": budget, **settings})
    if (rank := setup.recipe.learner.lora.rank) not in _baselines:
        _baselines[rank] = _baseline(setup)
    plain = _baselines[rank]

    torch.compiler.reset()
    learner = setup.learner()
    if plain.adapters:
        learner.policy.assign(plain.adapters)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):  # or it would go on uncompiled
        learner.accumulate(plain.batch, range(len(plain.batch.rows)))
    errors = _errors(_gradients(learner.policy.named), plain.gradient)

    exact = setup.recipe.model.dtype == "float32"
    limits = {name: FLOAT32_LIMIT if exact else BFLOAT16_FACTOR * plain.bfloat16_errors[name] for name in errors}
    shares = np.array([errors[name] / limits[name] for name in errors])
    worst = [*errors][shares.argmax()]  # a NaN, if there is one
    where = worst.rpartition("model.")[2].removesuffix(".default.weight")
    report = f"error {errors[worst]:.1e}, limit {limits[worst]:.1e}, in {where}"
    if not shares.max() <= 1:
        raise CheckFailed(f"{report}; {np.sum(~(shares <= 1))} of {len(shares)} parameters are over theirs")
    yield report


def _baseline(setup: Setup) -> Baseline:
    work = replace(setup.work, tasks=2, group_size=2, max_steps=4)
    steps = steps_of(random_episodes(work))
    rows = [Row(step.whole_prompt, step.reply.ids[: work.reply - at % 5]) for at, step in enumerate(steps)]
    model = _plain_model(setup, torch.float32)
    with torch.no_grad():
        old = [_plain_forward(model, row)[0] for row in rows]
    reference = [each + 0.3 * torch.randn_like(each) for each in old]
    batch = PreparedBatch(rows, np.random.default_rng(0).normal(size=len(rows)), old, reference, old)
    gradient = _plain_gradient(model, batch, setup)
    adapters = {name: each.detach() for name, each in model.named_parameters() if "lora_" in name}
    del model
    rounded = _plain_gradient(_plain_model(setup, torch.bfloat16), batch, setup)
    return Baseline(batch, adapters, gradient, _errors(rounded, gradient))


def _plain_model(setup: Setup, dtype: torch.dtype) -> Any:
    """The model as transformers and peft make it, with eager attention. Its adapters are the same in every call."""
    disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(setup.model, dtype=dtype, attn_implementation="eager")
    lora = setup.recipe.learner.lora
    if lora.rank:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear"))
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    return model.to(setup.work.device).eval()


def _plain_forward(model: Any, row: Row) -> tuple[Tensor, Tensor]:
    """The log-probability and the entropy at each token of one row's reply."""
    ids = torch.tensor(np.concatenate([row.prompt.ids, row.reply]), dtype=torch.long, device=model.device)
    start = len(row.prompt)
    logprobs = model(input_ids=ids[None], use_cache=False).logits[0, start - 1 : -1].float().log_softmax(-1)
    return logprobs.gather(1, ids[start:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)


def _plain_gradient(model: Any, batch: PreparedBatch, setup: Setup) -> Tensors:
    """The gradient of the mean over tokens of PPO's loss, the k3 KL and the entropy bonus. No ratio is near a clip."""
    algorithm = setup.recipe.algorithm
    tokens = sum(len(row.reply) for row in batch.rows)
    assert batch.reference is not None
    for row, advantage, old, reference in zip(batch.rows, batch.advantage, batch.old, batch.reference, strict=True):
        logprob, entropy = _plain_forward(model, row)
        kl = (reference - logprob).exp() - (reference - logprob) - 1
        loss = -float(advantage) * (logprob - old).exp() + algorithm.kl * kl - algorithm.entropy * entropy
        (loss.sum() / tokens).backward()
    return _gradients({name: each for name, each in model.named_parameters() if each.requires_grad})


def _gradients(parameters: Mapping[str, Tensor]) -> Tensors:
    return {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in parameters.items()}


def _errors(found: Tensors, plain: Tensors) -> dict[str, float]:
    return {name: ((found[name].float() - each).norm() / each.norm()).item() for name, each in plain.items()}
