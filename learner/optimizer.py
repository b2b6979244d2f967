"""AdamW that skips a step which is not finite, and whose saved state suits any number of ranks."""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from learner.model import TrainableModel
from learner.ranks import Ranks, full_tensor
from t2spo_ray.config import LearnerConfig
from t2spo_ray.errors import T2spoError
from t2spo_ray.modeling.hub import loading
from t2spo_ray.modeling.policy import in_buckets

MOMENTS = ("exp_avg", "exp_avg_sq")
COUNTS = "counts.json"
FILE_BYTES = 2 << 30


class Optimizer:
    """AdamW with gradient clipping, over a model's trained weights."""

    def __init__(self, model: TrainableModel, config: LearnerConfig, ranks: Ranks) -> None:
        self._named, self._config, self._ranks = model.named, config, ranks
        self._adam = torch.optim.AdamW(model.parameters, config.lr, weight_decay=config.weight_decay, fused=True)
        self._skipped_in_a_row = 0
        self.steps = 0
        """The steps that this object has applied."""

    def step(self, loss: float) -> float | None:
        """Apply and clear the gradient. Returns its norm, or None if the step was skipped as not finite."""
        norm = full_tensor(nn.utils.clip_grad_norm_(self._named.values(), self._config.max_grad_norm)).item()
        if finite := math.isfinite(norm) and math.isfinite(loss):
            self.steps += 1
            self._adam.step()
        self._adam.zero_grad()
        self._skipped_in_a_row = 0 if finite else self._skipped_in_a_row + 1
        if self._skipped_in_a_row > self._config.max_skips:
            raise T2spoError(
                f"the loss or gradient was not finite in {self._skipped_in_a_row} optimizer steps in a row, over "
                f"learner.max_skips={self._config.max_skips}. Move away the checkpoints of rounds that skipped steps, "
                "and try run.resume=true with a lower learner.lr"
            )
        return norm if finite else None

    def save(self, folder: Path | None) -> None:
        """Write the moments and step counts. Only the main rank gives a folder."""
        states = {name: state for name, parameter in self._named.items() if (state := self._adam.state.get(parameter))}

        def moments() -> Iterator[tuple[str, Tensor]]:
            return ((f"{name}.{kind}", full_tensor(state[kind])) for name, state in states.items() for kind in MOMENTS)

        if folder is None:
            for _ in moments():
                pass
            return
        folder.mkdir()
        for number, bucket in enumerate(in_buckets(moments(), FILE_BYTES)):
            safetensors.torch.save_file(bucket, folder / f"moments-{number:03d}.safetensors")
        steps = {name: int(state["step"]) for name, state in states.items()}
        (folder / COUNTS).write_text(json.dumps({"steps": steps, "skipped_in_a_row": self._skipped_in_a_row}))

    def restore(self, folder: Path | None) -> None:
        """Read what `save` wrote, under any number of ranks."""
        with ExitStack() as stack:
            counts, files = {}, {}
            if folder:
                with loading("run.dir", folder):
                    counts = json.loads((folder / COUNTS).read_bytes())
                    opened = [stack.enter_context(safetensors.safe_open(path, "pt")) for path in folder.glob("mom*")]
                    found = {key: file for file in opened for key in file.keys()}  # noqa: SIM118
                    files = {key: found[key] for name in counts["steps"] for key in (f"{name}.{m}" for m in MOMENTS)}
            counts = self._ranks.broadcast(counts)
            self._skipped_in_a_row = counts["skipped_in_a_row"]
            for name, steps in counts["steps"].items():
                parameter = self._named[name]
                state = self._adam.state[parameter] = {"step": torch.tensor(float(steps), device=self._ranks.device)}
                for kind in MOMENTS:
                    key = f"{name}.{kind}"
                    state[kind] = self._ranks.shard_like(parameter, files[key].get_tensor(key) if folder else None)
