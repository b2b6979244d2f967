"""How much arithmetic an update has, and how fast the same device does a plain matrix product.

The contexts watch the `models` that they are given, or else all. Watching all takes torch's global hooks, for which a
compiled block is compiled again.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel

from t2spo_ray.types import Step

LOOK_SECONDS = 2.0
"""The least time from one plain product to the next."""


def _products() -> int:
    """How often a product of this pass counts: with a backward pass, itself and two gradients."""
    return 3 if torch.is_grad_enabled() else 1


def _is_embedding(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Embedding)


def _is_rotary(module: torch.nn.Module) -> bool:
    return type(module).__name__.endswith("RotaryEmbedding")


@contextmanager
def _watching(
    models: Sequence[torch.nn.Module], is_wanted: Callable[[torch.nn.Module], bool], note: Callable[..., None]
) -> Iterator[None]:
    """A context in which `note` gets the arguments of each call of a wanted module."""

    def hook(module: torch.nn.Module, inputs: tuple[Any, ...], named: dict[str, Any], _: object) -> None:
        if is_wanted(module):
            note(*inputs, *named.values())

    with ExitStack() as hooks:
        if not models:
            hooks.enter_context(torch.nn.modules.module.register_module_forward_hook(hook, with_kwargs=True))
        for module in {module for model in models for module in model.modules() if is_wanted(module)}:
            hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        yield


@contextmanager
def counting(passes: list[int], *models: torch.nn.Module) -> Iterator[None]:
    """The tokens that enter a model. With a backward pass they count thrice; recomputing counts for nothing."""
    with _watching(models, _is_embedding, lambda ids, *_: passes.append(ids.numel() * _products())):
        yield


@contextmanager
def attending(pairs: list[int], *models: torch.nn.Module) -> Iterator[None]:
    """Each pass's pairs of a token and one that it attends to, counted as `counting` counts tokens."""

    def note(hidden: torch.Tensor, positions: torch.Tensor) -> None:
        seen = (positions + 1).expand(hidden.shape[:2])
        pairs.append(int(seen.sum()) * _products())

    with _watching(models, _is_rotary, note):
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
    def between_passes(self, *models: torch.nn.Module) -> Iterator[None]:
        """A context in which the product is timed as passes begin."""
        with _watching(models, _is_embedding, self._look):
            yield

    def _look(self, *_: object) -> None:
        if time.perf_counter() < self._next_look:
            return
        self._product[0, 0].item()  # a GPU first finishes the pass before
        began = time.perf_counter()
        torch.mm(self._left, self._right, out=self._product)[0, 0].item()
        ended = time.perf_counter()
        self.tflops.append(2 * len(self._left) ** 3 / (ended - began) / 1e12)
        self.seconds += ended - began
        self._next_look = ended + LOOK_SECONDS
