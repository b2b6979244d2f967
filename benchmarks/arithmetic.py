"""How much arithmetic an update has, and how fast the same device does a plain matrix product."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel

from t2spo_ray.types import Step

LOOK_SECONDS = 2.0
"""The least time from one plain product to the next."""


def _products() -> int:
    """How often a product of this pass counts: with a backward pass, itself and two gradients."""
    return 3 if torch.is_grad_enabled() else 1


@contextmanager
def counting(passes: list[int]) -> Iterator[None]:
    """The tokens that enter a model. With a backward pass they count thrice; recomputing counts for nothing."""

    def note(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if isinstance(module, torch.nn.Embedding):
            passes.append(inputs[0].numel() * _products())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield


@contextmanager
def attending(pairs: list[int]) -> Iterator[None]:
    """Each pass's pairs of a token and one that it attends to, counted as `counting` counts tokens."""

    def note(module: torch.nn.Module, inputs: tuple[Any, ...], named: dict[str, Any], _: object) -> None:
        if type(module).__name__.endswith("RotaryEmbedding"):
            hidden, positions = *inputs, *named.values()
            seen = (positions + 1).expand(hidden.shape[:2])
            pairs.append(int(seen.sum()) * _products())

    with torch.nn.modules.module.register_module_forward_hook(note, with_kwargs=True):
        yield


def learner_flops(model: PreTrainedModel, steps: list[Step], passed: int, pairs: int) -> float:
    """The arithmetic of an update with the totals of `counting` and `attending`. Masked scores count for nothing."""
    layers = model.config.num_hidden_layers
    block = (model.num_parameters() - model.get_input_embeddings().weight.numel()) / layers
    # A pair has a product with the key and one with the value.
    whole_block = block * passed + 2 * model.config.hidden_size * pairs
    # The head sees the replies alone: once in the reference pass, and thrice in training.
    replies = 4 * sum(len(step.reply.ids) for step in steps)
    return 2 * (layers * whole_block + model.get_output_embeddings().weight.numel() * replies)


class PlainProduct:
    """The speed of a product of two large square matrices, between the passes of an update.

    A shared processor's speed changes from one second to the next, so only a product at the same time compares.
    """

    def __init__(self, device: str, dtype: torch.dtype) -> None:
        size = 8192 if device == "cuda" else 2048
        self._left, self._right = torch.randn((2, size, size), device=device, dtype=dtype)
        self._product = self._left @ self._right
        self._next_look = 0.0
        self.tflops: list[float] = []
        self.seconds = 0.0
        """Spent on the products, which is no part of the update's time."""

    @contextmanager
    def between_passes(self) -> Iterator[None]:
        """A context in which the product is timed as passes begin."""
        with torch.nn.modules.module.register_module_forward_pre_hook(self._look):
            yield

    def _look(self, module: torch.nn.Module, _: object) -> None:
        if not isinstance(module, torch.nn.Embedding) or time.perf_counter() < self._next_look:
            return
        self._product[0, 0].item()  # a GPU first finishes the pass before
        began = time.perf_counter()
        torch.mm(self._left, self._right, out=self._product)[0, 0].item()
        ended = time.perf_counter()
        self.tflops.append(2 * len(self._left) ** 3 / (ended - began) / 1e12)
        self.seconds += ended - began
        self._next_look = ended + LOOK_SECONDS
