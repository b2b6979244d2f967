"""From the last hidden states to log-probabilities and entropies, without keeping all logits in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from t2spo_ray.modeling.grammar import unpack_mask
from t2spo_ray.modeling.policy import indices, on_device
from t2spo_ray.types import Mask

FORBIDDEN = -1e9
"""The logit of a masked token. Finite, so that its term in the entropy is 0 and not NaN."""

Allowed = list[Mask | None]
"""For each position, the tokens that could be sampled there. None if all could."""


def masked(logits: Tensor, allowed: Allowed) -> Tensor:
    """The logits, with `FORBIDDEN` for the tokens that could not be sampled."""
    if not any(allowed):
        return logits
    forbidden = logits.new_zeros(logits.shape, dtype=torch.bool)
    masks = {position: mask for position, mask in enumerate(allowed) if isinstance(mask, list)}
    forbidden.index_fill_(0, indices([*masks], logits.device), True)
    places = [position * logits.shape[1] + token for position, tokens in masks.items() for token in tokens]
    forbidden.view(-1).index_fill_(0, indices(places, logits.device), False)
    for bits in {mask for mask in allowed if isinstance(mask, bytes)}:
        positions = indices([position for position, mask in enumerate(allowed) if mask == bits], logits.device)
        forbidden[positions] = on_device(~unpack_mask(bits, logits.shape[1]), logits.device, torch.bool)
    return logits.masked_fill(forbidden, FORBIDDEN)


def logprob_and_entropy(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """[tokens, 2]: each target's log-probability, and the entropy there."""
    distribution = _log_softmax(logits, temperature)
    entropy = -(distribution.exp() * distribution).sum(dim=-1, keepdim=True)
    return torch.cat([distribution.gather(1, targets[:, None]), entropy], dim=1)


def logit_gradient(logits: Tensor, targets: Tensor, temperature: float, entropy: Tensor, upstream: Tensor) -> Tensor:
    """The gradient of `logprob_and_entropy` for the logits, given that for its two columns, `a` and `b`.

    (a * [token is the target] - p * (a + b * (log p + entropy))) / temperature
    """
    a, b = (upstream / temperature).split(1, dim=1)
    distribution = _log_softmax(logits, temperature)
    gradient = torch.addcmul(-a - b * entropy, distribution, -b).mul_(distribution.exp_())
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    return gradient.addcmul_(is_target, a).to(logits.dtype)


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits.float() if temperature == 1 else logits.float() / temperature).log_softmax(dim=-1)


@dataclass(frozen=True)
class FusedHead:
    """The projection to logits and `logprob_and_entropy` as one operation, for a chunk of positions at a time.

    Autograd would keep three float32 arrays of the logits' size. This keeps none, and projects again for the gradient.
    """

    statistics: Callable[[Tensor, Tensor, float], Tensor] = logprob_and_entropy
    gradient: Callable[[Tensor, Tensor, float, Tensor, Tensor], Tensor] = logit_gradient

    @classmethod
    def compiled(cls) -> "FusedHead":
        """One whose passes over the logits are compiled."""
        return cls(torch.compile(logprob_and_entropy, dynamic=True), torch.compile(logit_gradient, dynamic=True))

    def __call__(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, allowed: Allowed, temperature: float, chunk: int
    ) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return _Fused.apply(hidden, weight, self, _Positions(targets, allowed, temperature, chunk))


@dataclass(frozen=True)
class _Positions:
    targets: Tensor
    allowed: Allowed
    temperature: float
    chunk: int

    def logits(self, hidden: Tensor, weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, len(hidden), self.chunk):
            part = slice(start, start + self.chunk)
            yield part, masked(hidden[part] @ weight.T, self.allowed[part])


def _copy(whole: Tensor, part: slice) -> Tensor:
    """Not a view, for which torch would compile again once the whole is longer than the part."""
    return whole[part].clone(memory_format=torch.contiguous_format)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, head: FusedHead, at: _Positions) -> Tensor:
        found = hidden.new_empty((len(hidden), 2), dtype=torch.float32)
        for part, logits in at.logits(hidden, weight):
            found[part] = head.statistics(logits, _copy(at.targets, part), at.temperature)
        context.save_for_backward(hidden, weight, found)
        context.head = head
        context.at = at
        return found

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, found = context.saved_tensors
        at = context.at
        for_hidden = torch.empty_like(hidden)
        for_weight = torch.zeros_like(weight) if context.needs_input_grad[1] else None
        for part, logits in at.logits(hidden, weight):
            for_logits = context.head.gradient(
                logits, _copy(at.targets, part), at.temperature, _copy(found[:, 1:], part), _copy(upstream, part)
            )
            for_hidden[part] = for_logits @ weight
            if for_weight is not None:
                for_weight.addmm_(for_logits.T, hidden[part])
        return for_hidden, for_weight, None, None
