"""Working weights in bfloat16 over master weights in float32, for a learner with one rank.

Autocast alone would cast every weight again in each pass, and every gradient back. With several ranks, FSDP2's mixed
precision does this job.
"""

from functools import partial

import torch
from torch import Tensor, nn


class MasterWeights:
    """Float32 copies of a model's parameters, which get its gradients and which the optimizer changes.

    The model's own parameters become `dtype`.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self._working = dict(model.named_parameters())
        self.named = {name: nn.Parameter(each.detach()) for name, each in self._working.items()}
        cast_parameters(model, dtype)
        for name, each in self._working.items():
            each.register_post_accumulate_grad_hook(partial(_move_gradient, self.named[name]))

    @torch.no_grad()
    def refresh(self) -> None:
        """Make the working weights the masters', rounded."""
        for name, each in self._working.items():
            each.copy_(self.named[name])


def cast_parameters(model: nn.Module, dtype: torch.dtype) -> None:
    """Change the type of a model's parameters. Its buffers stay, as rotary frequencies need float32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)


def _move_gradient(master: Tensor, working: Tensor) -> None:
    """Add a micro-batch's gradient to the master's, since a sum in bfloat16 would lose the small terms."""
    assert working.grad is not None
    master.grad = working.grad.float() if master.grad is None else master.grad.add_(working.grad)
    working.grad = None
