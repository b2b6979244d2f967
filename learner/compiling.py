"""`torch.compile`, for packs of every shape. Attention is left out: its shapes differ with every pack."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import nn

from learner.activations import blocks

P = ParamSpec("P")
R = TypeVar("R")


def compiled(function: Callable[P, R]) -> Callable[P, R]:
    """The function, compiled at its first call."""
    return torch.compile(function, dynamic=True)


def compile_blocks(model: nn.Module) -> None:
    """Compile a model block by block. They all share their graphs, so a deep model takes no longer."""
    for block in blocks(model):
        block.forward = compiled(block.forward)
