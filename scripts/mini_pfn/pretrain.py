"""Pretrain a small regressor in TabPFN's v3 architecture on synthetic tasks alone.

    python -m scripts.mini_pfn.pretrain mini-pfn-v3.safetensors --seconds 2400

The result loads with `tabpfn.TabPFNRegressor(model_path=...)`, which needs "v3"
in the file's name. It shares no weights with Prior Labs' checkpoints.
"""

import argparse
import dataclasses
import random
import time
from collections import defaultdict
from pathlib import Path
from typing import cast

import torch
from tabpfn.architectures import tabpfn_v3
from tabpfn.checkpoint import save_as_safetensors
from tabpfn.inference_config import InferenceConfig
from tabpfn.preprocessing import PreprocessorConfig
from torch import Tensor, nn

from scripts.mini_pfn import prior

CONFIG = tabpfn_v3.TabPFNV3Config(
    max_num_classes=0,
    num_buckets=128,
    embed_dim=32,
    dist_embed_num_blocks=1,
    dist_embed_num_heads=1,
    dist_embed_num_inducing_points=8,
    feat_agg_num_blocks=1,
    feat_agg_num_heads=2,
    feat_agg_num_cls_tokens=3,
    nlayers=4,
    icl_num_heads=3,
    softmax_scaling_mlp_hidden_dim=32,
)
INFERENCE = InferenceConfig(
    PREPROCESS_TRANSFORMS=[PreprocessorConfig("none", categorical_name="numeric")],
    REGRESSION_Y_PREPROCESS_TRANSFORMS=(None,),
    FINGERPRINT_FEATURE=False,
    SOFTMAX_TEMPERATURE=1.0,
    N_ESTIMATORS=2,
    MAX_CPU_SAMPLES=5000,
)
SHAPES = [  # (support rows, columns), cheapest first
    (32, 3), (64, 2), (48, 6), (128, 4), (96, 10), (64, 8), (256, 7), (160, 10), (128, 18),
    (384, 10), (256, 18), (512, 10), (768, 10), (384, 18), (200, 34), (512, 34), (1024, 18),
]  # fmt: skip
CELLS_PER_STEP = 24_000
STEPS_PER_DRAW = 6
PEAK_RATE = 3e-3


class Muon:
    """Momentum orthogonalized by Newton-Schulz, one batched pass per matrix shape."""

    def __init__(self, matrices: list[Tensor], rate: Tensor) -> None:
        self.rate = rate
        self.groups: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for matrix in matrices:
            self.groups[matrix.shape].append(matrix)
        self.momenta = {shape: torch.zeros(len(group), *shape) for shape, group in self.groups.items()}

    @torch.no_grad()
    def step(self) -> None:
        for shape, group in self.groups.items():
            grad = torch.stack([cast(Tensor, matrix.grad) for matrix in group])
            x = grad.lerp(self.momenta[shape].lerp_(grad, 0.05), 0.95)
            x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
            for _ in range(5):
                gram = x @ x.mT
                x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
            change = self.rate * (0.2 * max(shape) ** 0.5 * x + 0.03 * torch.stack(group))
            torch._foreach_sub_(group, list(change))


def build() -> nn.Module:
    model = tabpfn_v3.get_architecture(CONFIG)
    model.regression_borders = torch.linspace(-2.8, 2.8, CONFIG.num_buckets + 1).sinh()
    for module in model.modules():
        if isinstance(module, tabpfn_v3.SoftmaxScalingMLP):  # start as plain attention
            nn.init.zeros_(module.base_mlp[-1].weight)
            nn.init.ones_(module.base_mlp[-1].bias)
    return model


def optimizers(model: nn.Module, rate: Tensor) -> tuple[Muon, torch.optim.AdamW]:
    """Muon for the hidden matrices, AdamW for the rest; both follow `rate`."""
    hidden = {
        name: p
        for name, p in model.named_parameters()
        if p.ndim == 2 and min(p.shape) >= 32 and "output_projection.2" not in name and "base_mlp" not in name
    }
    rest = [p for name, p in model.named_parameters() if name not in hidden and p.requires_grad]
    return Muon(list(hidden.values()), rate), torch.optim.AdamW(rest, rate, (0.9, 0.98), weight_decay=0, fused=True)


def losses(model: nn.Module, x: Tensor, y: Tensor, support: int) -> Tensor:
    """Cross-entropy against a blurred target, and the squared error of the mean."""
    logits = model(x.transpose(0, 1), y[:, :support].T.contiguous())
    log_p = logits.log_softmax(-1)
    target = y[:, support:].T
    borders = cast(Tensor, model.regression_borders)
    blurred = torch.special.ndtr((borders - target[..., None]) / 0.08).diff(dim=-1)
    mean = (log_p.exp() * (borders[1:] + borders[:-1]) / 2).sum(-1)
    return torch.stack([-(blurred * log_p).sum(-1).mean(), (mean - target).square().mean()])


def save(model: nn.Module, path: Path) -> None:
    weights = {k: v if k == "regression_borders" else v.half() for k, v in model.state_dict().items()}
    checkpoint = {
        "state_dict": weights,
        "config": dataclasses.asdict(CONFIG),
        "architecture_name": "tabpfn_v3",
        "inference_config": dataclasses.asdict(INFERENCE),
    }
    save_as_safetensors(checkpoint, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.set_flush_denormal(True)
    torch.manual_seed(args.seed)
    random.seed(args.seed)
    model = build().train()
    rate = torch.zeros(())
    muon, adam = optimizers(model, rate)

    began = time.monotonic()
    reported = 0.0
    steps = 0
    seen = 0
    recent = []
    while (elapsed := time.monotonic() - began) < args.seconds:
        done = elapsed / args.seconds
        support, columns = random.choice(SHAPES[: int(5 + done * 3 * len(SHAPES))])
        queries = min(256, max(64, support // 2))
        tasks = 2 * max(1, CELLS_PER_STEP // (2 * (support + queries) * (columns + 4)))
        x, y = prior.sample(tasks * STEPS_PER_DRAW, support, queries, columns)
        rate.fill_(PEAK_RATE * min(1, (steps + 1) / 200, (1 - done) / 0.7 + 0.01))
        for batch in zip(x.split(tasks), y.split(tasks), strict=True):
            model.zero_grad()
            loss = losses(model, *batch, support)
            loss.sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            muon.step()
            adam.step()
            recent.append(loss.detach())
        steps = steps + STEPS_PER_DRAW
        seen = seen + len(x)
        if elapsed - reported > 60:
            entropy, error = torch.stack(recent).mean(0).tolist()
            print(f"{elapsed:5.0f}s {steps} steps {seen} tasks  ce {entropy:.3f}  mse {error:.3f}", flush=True)
            reported = elapsed
            recent = []
            save(model, args.out)
    save(model, args.out)
    print(f"done: {steps} steps, {seen} tasks")


if __name__ == "__main__":
    main()
