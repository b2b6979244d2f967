"""A model's outputs at chosen tokens, without the work that only the other tokens' outputs need."""

from contextlib import ExitStack
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class _Wanted:
    """The places whose outputs are read. All blocks get it, and for a bare tensor they would be compiled again."""

    places: Tensor


def logits_at(model: Any, places: Tensor, **inputs: Any) -> Tensor:
    """The model's output at these places in its flattened batch. The head sees no other token."""
    if getattr(model, "trims_last_block", False):
        inputs["wanted"] = _Wanted(places)
    # Not `logits_to_keep`: with several threads, its backward pass adds in a different order each time.
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, given: _select(given[0], places), prepend=True):
        return model(**inputs, use_cache="past_key_values" in inputs).logits[0]


def trim_last_block(model: Any) -> None:
    """Let the last block skip the tokens that `logits_at` does not read. Only their keys and values are needed."""
    *earlier, last = model.get_decoder().layers
    if earlier:  # an only block is also the middle one, whose hidden states are read at every token
        last.forward = MethodType(_trimmed_block, last)
        model.trims_last_block = True


def _trimmed_block(block: Any, hidden: Tensor, *arguments: Any, wanted: _Wanted | None = None, **options: Any) -> Any:
    forward = type(block).forward
    batch, length, _ = hidden.shape
    if wanted is None or length == 1:
        return forward(block, hidden, *arguments, **options)
    read = wanted.places.unique()

    def spread(_: nn.Module, __: object, output: Tensor) -> Tensor:
        zeros = output.new_zeros((batch * length, output.shape[2]))
        return zeros.index_copy_(0, read, output[0]).unflatten(0, (batch, length))

    # The hooks are set here and not around the whole pass, so that a block that is recomputed has them too.
    with ExitStack() as hooks:
        for part in (block.self_attn.q_proj, block.self_attn.o_proj, block.mlp):
            hooks.enter_context(part.register_forward_pre_hook(lambda _, given: _select(given[0], read)))
            hooks.enter_context(part.register_forward_hook(spread))
        return forward(block, hidden, *arguments, needed_queries=read, **options)


def _select(hidden: Tensor, places: Tensor) -> Tensor:
    return hidden.flatten(0, 1).index_select(0, places)[None]
