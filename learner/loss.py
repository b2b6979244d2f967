"""The terms of the objective. Every tensor has one entry for each generated token, or with PPO for each turn."""

import math

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0
"""Far beyond any clip, and short of where `exp` overflows."""


def surrogate(logprob: Tensor, old: Tensor, advantage: Tensor, clip: float, dual_clip: float | None) -> Tensor:
    """The clipped surrogate, as a loss."""
    ratio = (logprob - old).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(1 - clip, 1 + clip))
    if dual_clip is None:
        return loss
    return torch.where(advantage < 0, torch.minimum(loss, -advantage * dual_clip), loss)


def k3(logprob: Tensor, reference: Tensor) -> Tensor:
    """An estimate of KL(policy || reference) that is never negative. Capped at 10, as in verl-agent."""
    log_ratio = (reference - logprob).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (log_ratio.exp() - log_ratio - 1).clamp(max=10)


def importance(old: Tensor, sampled: Tensor, cap: float) -> Tensor:
    """The truncated importance weight: how much likelier the old policy makes what staler weights sampled."""
    return (old - sampled).clamp(max=math.log(cap)).exp()


def value_loss(value: Tensor, old: Tensor, target: Tensor, clip: float) -> Tensor:
    """PPO's clipped squared error of a value."""
    return 0.5 * torch.maximum((value - target) ** 2, (value.clamp(old - clip, old + clip) - target) ** 2)
