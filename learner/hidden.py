"""A state's hidden states: the mean over its prompt of the starting policy's middle layer.

The starting policy never changes, so a row means the same in every round. Its middle layer predicts returns better
than its last does, and costs half as much.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from learner.activations import blocks
from learner.batching import Row
from learner.logprobs import PLAIN_HEADS
from learner.model import TrainableModel
from learner.ranks import Ranks
from t2spo_ray.types import Floats, Tokens

MAX_WIDTH = 512
"""Further columns are left out, which bounds the history. What a layer knows is spread over all of them."""


@torch.no_grad()
def hidden_states(policy: TrainableModel, ranks: Ranks, prompts: Sequence[Tokens]) -> Floats:
    """A vector for each prompt."""
    rows = [*map(Row.of_prompt, prompts)]
    with policy.reference() as model, _middle_layer(model) as outputs:
        width = min(policy.model.config.hidden_size, MAX_WIDTH)
        means = torch.zeros((len(rows), width), device=policy.device)
        for group, is_real in policy.microbatches(rows, range(len(rows))):
            inputs = [prompts[index] for index in group]
            paths, path_of, arguments = policy.forward.layout(inputs)
            policy.forward.run(model, paths[0, :1], arguments)
            by_token = outputs.pop().flatten(0, -2)[:, :width].float()
            for index, prompt, path in zip(group, inputs, path_of.tolist(), strict=True):
                means[index] += by_token[paths[path, : len(prompt)]].mean(0) * is_real
    return np.asarray(ranks.sum(means).cpu())


@contextmanager
def _middle_layer(model: Any) -> Iterator[list[Tensor]]:
    """A context in which each pass adds the middle block's output to a list. Known families skip the later blocks."""
    outputs: list[Tensor] = []
    layers = model.config.num_hidden_layers
    middle = (layers + 1) // 2

    def keep(_: object, __: object, output: Tensor | tuple[Tensor]) -> None:
        outputs.append(output[0] if isinstance(output, tuple) else output)

    if model.config.model_type in PLAIN_HEADS:
        model.config.num_hidden_layers = middle
    try:
        with blocks(model)[middle - 1].register_forward_hook(keep):
            yield outputs
    finally:
        model.config.num_hidden_layers = layers
