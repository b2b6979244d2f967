"""The terms of the objective: the policy losses, the KL estimate, importance weights and the value loss."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.errors import ConfigError
from t2spo_ray.packages import load_attribute

MAX_LOG_RATIO = 20.0
"""Log-ratios are clamped to this, so that `exp` cannot overflow. It is far outside any clip range."""
ROUNDING_GAP = 1e-3
"""In nats. A smaller gap gets the weight 1: it depends on the engine's batching, and would make runs irreproducible."""

Loss = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""`(logprobs, old_logprobs, advantages, mask)` gives a loss for each token.

All are [steps, tokens] and padded on the right, except that `advantages` is [steps, 1] unless it is given by token.
"""


def ppo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, config: AlgorithmConfig) -> Tensor:
    """The clipped surrogate, with a ratio for each token."""
    return surrogate(logprobs - old_logprobs, advantages, config)


def gspo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, config: AlgorithmConfig) -> Tensor:
    """The clipped surrogate, with one ratio for each reply: the geometric mean of its tokens' (arXiv 2507.18071)."""
    log_ratio = ((logprobs - old_logprobs) * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
    if advantages.shape[1] > 1:  # GSPO-token: the same ratio, but each token's advantage moves only that token
        log_ratio = log_ratio.detach() + logprobs - logprobs.detach()
    return surrogate(log_ratio, advantages, config).expand_as(logprobs)


def cispo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, config: AlgorithmConfig) -> Tensor:
    """REINFORCE with a capped ratio as its weight, so that no token loses its gradient (arXiv 2506.13585)."""
    ratio = (logprobs - old_logprobs).detach().exp()
    return -ratio.clamp(max=config.ratio_range[1]) * advantages * logprobs


LOSSES = {"ppo": ppo, "gspo": gspo, "cispo": cispo}


def load_loss(config: AlgorithmConfig) -> Loss:
    """The loss that `algorithm.loss` names. A user's function is tried on a small batch."""
    if config.loss in LOSSES:
        return partial(LOSSES[config.loss], config=config)
    function = load_attribute("algorithm.loss", config.loss)
    logprobs = torch.full((2, 3), -1.0, requires_grad=True)
    expected = "algorithm.loss must take (logprobs, old_logprobs, advantages, mask), and give a loss for each token"
    try:
        found = function(logprobs, logprobs.detach(), torch.ones(2, 1), torch.ones(2, 3, dtype=torch.bool))
    except Exception as error:
        raise ConfigError(f"{expected}. {config.loss} raised {error!r}") from error
    if not (isinstance(found, Tensor) and found.shape == logprobs.shape and found.requires_grad):
        raise ConfigError(f"{expected}, as a tensor of the shape of `logprobs` that depends on them")
    return function


def surrogate(log_ratio: Tensor, advantages: Tensor, config: AlgorithmConfig) -> Tensor:
    """PPO's clipped surrogate as a loss, with the dual clip."""
    ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    loss = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(*config.ratio_range))
    if config.dual_clip is None:
        return loss
    return torch.where(advantages < 0, torch.minimum(loss, -advantages * config.dual_clip), loss)


def is_clipped(log_ratio: Tensor, advantages: Tensor, mask: Tensor, config: AlgorithmConfig) -> Tensor:
    """For each token, whether a clip changes its gradient. A user's loss is taken to clip as PPO does."""
    if config.loss == "gspo":
        log_ratio = ((log_ratio * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)).expand_as(log_ratio)
    ratio = log_ratio.exp()
    low, high = config.ratio_range
    if config.loss == "cispo":
        return (ratio > high) & (advantages != 0)
    below = (ratio < low) | (ratio > (config.dual_clip or math.inf))
    return ((ratio > high) & (advantages > 0)) | (below & (advantages < 0))


def k3(logprob: Tensor, reference: Tensor) -> Tensor:
    """An estimate of KL(policy || reference) that is never negative. Capped at 10, as in verl-agent."""
    log_ratio = (reference - logprob).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (log_ratio.exp() - log_ratio - 1).clamp(max=10)


def importance(old: Tensor, sampled: Tensor, cap: float) -> Tensor:
    """The truncated importance weight, `min(pi_old / pi_sampler, cap)`.

    It corrects for the engine's different arithmetic, and for off-policy steps.
    """
    gap = old - sampled
    return torch.where(gap.abs() < ROUNDING_GAP, 1.0, gap.clamp(max=math.log(cap)).exp())


def value_loss(value: Tensor, old: Tensor, target: Tensor, clip: float) -> Tensor:
    """PPO's clipped squared error of a value."""
    return 0.5 * torch.maximum((value - target) ** 2, (value.clamp(old - clip, old + clip) - target) ** 2)
