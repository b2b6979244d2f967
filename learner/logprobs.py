"""The policy's distribution at each reply token: the one that the engine sampled from."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from learner.batching import Row
from learner.head import FORBIDDEN as FORBIDDEN
from learner.head import FusedHead, logprob_and_entropy, masked
from t2spo_ray.modeling.packing import Pack, covering
from t2spo_ray.types import Tokens

POSITIONS_AT_ONCE = 512
LOGITS_AT_ONCE = 1 << 26


@dataclass(frozen=True)
class ForwardPass:
    """How a model is run: on which device, in which precision, and on packed or padded rows."""

    device: torch.device
    dtype: torch.dtype
    packed: bool
    head: FusedHead = FusedHead()  # noqa: RUF009

    def replies(self, model: nn.Module, rows: Sequence[Row], temperature: float) -> tuple[Tensor, Tensor]:
        """The log-probability and the entropy at every reply token, after the temperature and the token mask."""
        unforced = [(number, at) for number, row in enumerate(rows) for at in row.unforced]
        places = [(number, len(rows[number].prompt) - 1 + at) for number, at in unforced]
        targets = torch.tensor(
            [rows[number].reply[at] for number, at in unforced], dtype=torch.long, device=self.device
        )
        allowed = [options[at] if (options := rows[number].allowed) else None for number, at in unforced]
        inputs, head = [row.inputs for row in rows], model.get_output_embeddings()  # type: ignore[operator]

        def fused(hidden: Tensor) -> Tensor:
            chunk = max(1, min(POSITIONS_AT_ONCE, LOGITS_AT_ONCE // head.out_features))
            weight = head.weight.to(self.dtype)
            return self.head(hidden[0].to(self.dtype), weight, targets, allowed, temperature, chunk)[None]

        if self.packed:
            with _replacing_output(head, fused):
                found = self.outputs(model, inputs, places)
        else:
            found = logprob_and_entropy(masked(self.outputs(model, inputs, places), allowed), targets, temperature)
        starts = np.cumsum([0, *(len(row.reply) for row in rows)])
        at = torch.tensor([starts[number] + at for number, at in unforced], dtype=torch.long, device=self.device)
        logprob, entropy = found.new_zeros((starts[-1], 2)).index_copy(0, at, found).unbind(1)
        return logprob, entropy

    def outputs(self, model: nn.Module, inputs: Sequence[Tokens], places: Sequence[tuple[int, int]]) -> Tensor:
        """What the model's head gives at each place: a sequence's number and a position in it."""
        sequence, position = torch.tensor(places, dtype=torch.long, device=self.device).reshape(-1, 2).unbind(1)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            if self.packed:
                return Pack.of(inputs, self.device).run(model, sequence, position)
            kept, row_of = np.unique(covering(inputs), return_inverse=True)
            ids, filled = np.zeros((2, len(kept), max(map(len, inputs))), np.int64)
            for row, number in enumerate(kept):  # padded on the left, so that the places are in the last columns
                ids[row, -len(inputs[number]) :], filled[row, -len(inputs[number]) :] = inputs[number], 1
            mask, rows = torch.tensor(filled, device=self.device), torch.tensor(row_of, device=self.device)[sequence]
            columns, at = (position + (1 - mask).sum(dim=1)[rows]).unique(return_inverse=True)
            logits = model(
                input_ids=torch.tensor(ids, device=self.device),
                attention_mask=mask,
                position_ids=(mask.cumsum(dim=1) - 1).clamp(min=0),
                logits_to_keep=columns,
                use_cache=False,
            ).logits
            at = at if logits.shape[1] == len(columns) else columns[at]  # some models keep every column
            return logits.flatten(0, 1).index_select(0, rows * logits.shape[1] + at)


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
