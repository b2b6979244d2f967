"""Supervised training on demonstrations, with loss on the replies alone."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from learner.batching import Row
from learner.model import TrainableModel
from t2spo_ray.config import Config
from t2spo_ray.errors import T2spoError
from t2spo_ray.runs.schedule import derive_seed

WARMUP = 0.05


def fine_tune(model: TrainableModel, rows: list[Row], config: Config) -> Iterator[float]:
    """Take `warmstart.steps` optimizer steps, and yield the loss of each."""
    settings = config.warmstart
    optimizer = torch.optim.AdamW(
        model.parameters, settings.lr, betas=(0.9, 0.98), weight_decay=config.learner.weight_decay, fused=True
    )
    rng = np.random.default_rng(derive_seed(config.run.seed, "imitate"))
    epochs = math.ceil(settings.steps * settings.batch / len(rows))
    order = np.concatenate([rng.permutation(len(rows)) for _ in range(epochs)]).tolist()
    for step in range(settings.steps):
        chosen = order[step * settings.batch : (step + 1) * settings.batch]
        tokens = sum(len(rows[index].reply) for index in chosen)
        loss = 0.0
        for group, _ in model.microbatches(rows, chosen):
            logprob, _ = model.forward.replies(model.model, [rows[index] for index in group], 1.0)
            share = -logprob.sum() / tokens
            share.backward()
            loss += share.item()
        if not nn.utils.clip_grad_norm_(model.parameters, config.learner.max_grad_norm).isfinite():
            raise T2spoError(f"the gradient in warm-start step {step + 1} is not finite; try a lower warmstart.lr")
        rise = (step + 1) / (WARMUP * settings.steps)
        fall = 2 * (1 - step / settings.steps)
        optimizer.param_groups[0]["lr"] = settings.lr * min(rise, 1.0, fall)
        optimizer.step()
        model.refresh()
        optimizer.zero_grad()
        yield loss
