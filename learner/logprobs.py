"""The policy's distribution at each reply token: the one that the engine sampled from."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from learner.batching import Row
from learner.head import FORBIDDEN as FORBIDDEN
from learner.head import FusedHead, logprob_and_entropy, masked
from t2spo_ray.errors import ModelError
from t2spo_ray.modeling.packing import ARCHITECTURES, Pack, covering
from t2spo_ray.modeling.policy import indices, logits_at
from t2spo_ray.modeling.vision import VisionTower
from t2spo_ray.prompt import Piece, Prompt

POSITIONS_AT_ONCE = 512
LOGITS_AT_ONCE = 1 << 26
PLAIN_HEADS = (
    *ARCHITECTURES,
    "gemma3_text",
    "mixtral",
    "olmo2",
    "phi3",
    "qwen3_5_text",
    "qwen3_moe",
)


def can_fuse_head(shape: Any) -> bool:
    """Whether a model with this transformers config ends in one matrix product, with no bias, scale or cap."""
    return shape.model_type in PLAIN_HEADS and not getattr(shape, "final_logit_softcapping", None)


@dataclass(frozen=True)
class ForwardPass:
    """How a model is run: on which device, in which precision, and on packed or padded rows."""

    device: torch.device
    dtype: torch.dtype
    packed: bool
    head: FusedHead = FusedHead()  # noqa: RUF009
    tower: VisionTower | None = None

    def replies(self, model: Any, rows: Sequence[Row], temperature: float) -> tuple[Tensor, Tensor]:
        """The log-probability and the entropy at every reply token, after the temperature and the token mask."""
        unforced = np.concatenate([row.unforced for row in rows])
        number = np.repeat(range(len(rows)), [len(row.unforced) for row in rows])
        starts = np.cumsum([0, *(len(row.reply) for row in rows)])
        among_replies = starts[number] + unforced
        places = np.stack([number, np.array([len(row.prompt) - 1 for row in rows])[number] + unforced], axis=1)
        targets = indices(np.concatenate([row.reply for row in rows])[among_replies], self.device)
        allowed = [row.allowed[at] if row.allowed else None for row in rows for at in row.unforced.tolist()]
        inputs = [row.inputs for row in rows]
        head = model.get_output_embeddings()

        def fused(hidden: Tensor) -> Tensor:
            chunk = max(1, min(POSITIONS_AT_ONCE, LOGITS_AT_ONCE // head.out_features))
            weight = head.weight.to(self.dtype)
            return self.head(hidden[0].to(self.dtype), weight, targets, allowed, temperature, chunk)[None]

        if can_fuse_head(model.config):
            with _replacing_output(head, fused):
                found = self.outputs(model, inputs, places)
        else:
            found = logprob_and_entropy(masked(self.outputs(model, inputs, places), allowed), targets, temperature)
        at = indices(among_replies, self.device)
        logprob, entropy = found.new_zeros((starts[-1], 2)).index_copy(0, at, found).unbind(1)
        return logprob, entropy

    def outputs(self, model: Any, inputs: Sequence[Prompt], places: ArrayLike) -> Tensor:
        """What the model's head gives at each place: a sequence's number and a position in it."""
        sequence, position = np.reshape(places, (-1, 2)).T
        paths, path_of, arguments, pieces = self.layout(inputs)
        if self.tower:
            arguments = self.tower.with_images(arguments, pieces, model.config)
        elif any(prompt.images for prompt in inputs):
            raise ModelError("a prompt has an image, and teacher.name takes none. Choose a teacher that does")
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return logits_at(model, indices(paths[path_of[sequence], position], self.device), **arguments)

    def layout(self, inputs: Sequence[Prompt]) -> tuple[np.ndarray, np.ndarray, dict[str, Any], list[Piece]]:
        """Sequences as one batch: paths of places in its flattened tokens, each one's path, and the model's inputs."""
        if self.packed:
            pack = Pack.of(inputs, self.device)
            return pack.paths, pack.path_of, pack.arguments, pack.pieces
        kept, path_of = np.unique(covering(inputs), return_inverse=True)
        # Padding on the right needs no mask: neither causal attention nor a recurrent layer looks ahead.
        ids = pad_sequence([torch.tensor(inputs[number].ids, dtype=torch.long) for number in kept], batch_first=True)
        paths = np.arange(ids.numel()).reshape(ids.shape)
        pieces = [Piece(inputs[at], 0, len(inputs[at]), row * ids.shape[1]) for row, at in enumerate(kept)]
        return paths, path_of, {"input_ids": ids.to(self.device, non_blocking=True)}, pieces


@contextmanager
def _replacing_output(head: nn.Module, compute: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """A context in which the head returns `compute(hidden)`, and itself projects no token.

    This has to happen inside the model's forward pass, since FSDP2 has the head's weight whole only there.
    """
    hidden: list[Tensor] = []

    def divert(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        hidden.append(inputs[0])
        return inputs[0][:, :0]

    with head.register_forward_pre_hook(divert), head.register_forward_hook(lambda *_: compute(hidden.pop())):
        yield
