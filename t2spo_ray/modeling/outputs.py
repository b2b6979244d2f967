"""A model's outputs at chosen tokens, without the work that only the other tokens' outputs need."""

from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


@dataclass(frozen=True)
class _Wanted:
    """The places whose outputs are read. All blocks get it, and for a bare tensor they would be compiled again."""

    places: Tensor


def logits_at(model: Any, places: Tensor, **inputs: Any) -> Tensor:
    """The model's output at these places in its flattened batch. The head sees no other token."""
    inputs["use_cache"] = "past_key_values" in inputs
    if getattr(model, "trims_last_block", False) and inputs["input_ids"].shape[1] > 1:
        return model(**inputs, wanted=_Wanted(places)).logits[0]
    # Not `logits_to_keep`: with several threads, its backward pass adds in a different order each time.
    with _seeing_only(model.get_output_embeddings(), places):
        return model(**inputs).logits[0]


def trim_last_block(model: Any) -> None:
    """Let the last block skip the tokens that `logits_at` does not read. Only their keys and values are needed."""
    *earlier, last = model.get_decoder().layers
    if earlier:  # an only block is also the middle one, whose hidden states are read at every token
        last.forward = MethodType(_trimmed_block, last)
        model.trims_last_block = True


def _trimmed_block(block: Any, hidden: Tensor, wanted: _Wanted | None = None, **options: Any) -> Tensor:
    """The output of a Llama-like block at the wanted places, as a batch of one row."""
    if wanted is None:
        return type(block).forward(block, hidden, **options)
    attention = block.self_attn
    asking = wanted.places.unique()

    def spread(_: nn.Module, __: object, queries: Tensor) -> Tensor:
        zeros = queries.new_zeros((hidden.shape[:2].numel(), queries.shape[2]))
        return zeros.index_copy_(0, asking, queries[0]).unflatten(0, hidden.shape[:2])

    # The hooks are set here and not around the whole pass, so that a block that is recomputed has them too.
    with (
        _seeing_only(attention.q_proj, asking),
        attention.q_proj.register_forward_hook(spread),
        _seeing_only(attention.o_proj, wanted.places),
    ):
        attended, _ = attention(block.input_layernorm(hidden), needed_queries=asking, **options)
    residual = _select(hidden, wanted.places) + attended
    return residual + block.mlp(block.post_attention_layernorm(residual))


def _seeing_only(layer: nn.Module, places: Tensor) -> RemovableHandle:
    """A context in which the layer gets only these tokens."""
    return layer.register_forward_pre_hook(lambda _, given: _select(given[0], places), prepend=True)


def _select(hidden: Tensor, places: Tensor) -> Tensor:
    return hidden.flatten(0, 1).index_select(0, places)[None]
