"""A state's hidden states: the mean over its prompt of the starting policy's middle layer.

The starting policy never changes, so a row means the same in every round. Its middle layer predicts returns better
than its last does. It comes with the pass of a KL term, and without one costs half a pass.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from learner.activations import blocks
from learner.batching import Row
from learner.logprobs import PLAIN_HEADS
from learner.model import TrainableModel
from t2spo_ray.modeling.policy import indices

MAX_WIDTH = 512
"""Only this many columns are kept, to bound the history's size. A layer's information is spread over all columns."""


class HiddenStates:
    """Collects a vector for each row's prompt from the passes of a model, so that the KL term's pass serves too."""

    def __init__(self, policy: TrainableModel, rows: Sequence[Row]) -> None:
        self._policy = policy
        self._rows = rows
        width = min(policy.model.config.hidden_size, MAX_WIDTH)
        self.means = torch.zeros((len(rows), width), device=policy.device)
        """Zeros for the rows that this rank has not seen."""

    @contextmanager
    def of_pass(self, model: Any, group: list[int], is_real: bool) -> Iterator[None]:
        """A context for one pass of the model over these rows."""
        paths, path_of, *_ = self._policy.forward.layout([self._rows[index].inputs for index in group])
        places = indices(paths, self._policy.device)

        def keep(_: object, __: object, output: Tensor | tuple[Tensor]) -> None:
            states = output[0] if isinstance(output, tuple) else output
            by_token = states.flatten(0, -2)[:, : self.means.shape[1]].float()
            for index, path in zip(group, path_of.tolist(), strict=True):
                self.means[index] += by_token[places[path, : len(self._rows[index].prompt)]].mean(0) * is_real

        with blocks(model)[_half_depth(model) - 1].register_forward_hook(keep):
            yield

    @torch.no_grad()
    def read(self, model: Any) -> None:
        """Make passes for the hidden states alone. Known families skip the later blocks."""
        forward = self._policy.forward
        layers = model.config.num_hidden_layers
        needed = _half_depth(model) if model.config.model_type in PLAIN_HEADS else layers
        for group, is_real in self._policy.microbatches(self._rows, range(len(self._rows))):
            with self.of_pass(model, group, is_real):
                model.config.num_hidden_layers = needed
                try:
                    forward.outputs(model, [self._rows[index].inputs for index in group], [(0, 0)])
                finally:
                    model.config.num_hidden_layers = layers


def _half_depth(model: Any) -> int:
    return int(model.config.num_hidden_layers + 1) // 2
