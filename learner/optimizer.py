"""AdamW that skips a step which is not finite, and whose saved state suits any number of ranks."""

import json
import math
from itertools import count

import safetensors.torch
import torch
from torch import Tensor, nn

from learner.model import TrainableModel
from learner.ranks import Ranks, full_tensor
from learner.shards import own_files
from t2spo_ray.config import Config, LearnerConfig
from t2spo_ray.errors import T2spoError
from t2spo_ray.modeling.hub import loading
from t2spo_ray.modeling.policy import Weights
from t2spo_ray.runs.store import Store

MOMENTS = ("exp_avg", "exp_avg_sq")
COUNTS = "counts.json"
MAX_SKIPS = 3
"""Optimizer steps in a row that may be skipped as not finite. One more stops the run."""


class Optimizer:
    """AdamW with gradient clipping, over a model's trained weights."""

    def __init__(self, model: TrainableModel, config: LearnerConfig, ranks: Ranks) -> None:
        self._model = model
        self._named = model.named
        self._config = config
        self._ranks = ranks
        self._adam = torch.optim.AdamW(model.parameters, config.lr, weight_decay=config.weight_decay, fused=True)
        self._skipped_in_a_row = 0
        self.steps = 0
        """The steps that this object has applied."""

    def scale_rate(self, share: float) -> None:
        """Step with this share of the configured learning rate from now on."""
        self._adam.param_groups[0]["lr"] = share * self._config.lr

    def step(self, loss: float) -> float | None:
        """Apply and clear the gradient. Returns its norm, or None if the step was skipped as not finite."""
        norm = full_tensor(nn.utils.clip_grad_norm_(self._named.values(), self._config.max_grad_norm)).item()
        finite = math.isfinite(norm) and math.isfinite(loss)
        if finite:
            self.steps += 1
            self._adam.step()
            self._model.refresh()
        self._adam.zero_grad()
        self._skipped_in_a_row = 0 if finite else self._skipped_in_a_row + 1
        if self._skipped_in_a_row > MAX_SKIPS:
            raise T2spoError(
                f"the loss or gradient was not finite in {self._skipped_in_a_row} optimizer steps in a row. "
                "Move away the checkpoints of rounds that skipped steps, "
                "and try run.resume=true with a lower learner.lr"
            )
        return norm if finite else None

    def save(self, store: Store, folder: str) -> None:
        """Save into a store's folder, one file at a time and with no copy on the local disk."""
        states = {name: state for name, parameter in self._named.items() if (state := self._adam.state.get(parameter))}
        moments = {f"{name}.{kind}": state[kind] for name, state in states.items() for kind in MOMENTS}
        for number, content in own_files(moments, self._ranks):
            store.write(f"{folder}/{_moments_file(number)}", content)
        if self._ranks.is_main:
            steps = {name: int(state["step"]) for name, state in states.items()}
            counts = {"steps": steps, "skipped_in_a_row": self._skipped_in_a_row}
            store.write(f"{folder}/{COUNTS}", json.dumps(counts).encode())

    def restore(self, store: Store | None, folder: str) -> None:
        """Restore from a store's folder, one file at a time."""

        def content(name: str) -> bytes:
            if store is None or (found := store.read(f"{folder}/{name}")) is None:
                raise FileNotFoundError(f"{name} is missing")
            return found

        def moment(key: str) -> Tensor:
            with loading("run.dir", place):
                while key not in unused:
                    unused.update(safetensors.torch.load(content(next(files))))
            return unused.pop(key)

        place = f"{store.location}/{folder}" if store else folder
        files = map(_moments_file, count())
        unused: Weights = {}
        with loading("run.dir", place):
            counts = json.loads(content(COUNTS)) if store else {}
        counts = self._ranks.broadcast(counts)
        self._skipped_in_a_row = counts["skipped_in_a_row"]
        for name, steps in counts["steps"].items():
            parameter = self._named[name]
            state = self._adam.state[parameter] = {"step": torch.tensor(float(steps), device=self._ranks.device)}
            for kind in MOMENTS:
                state[kind] = self._ranks.shard_like(parameter, moment(f"{name}.{kind}") if store else None)


def _moments_file(number: int) -> str:
    return f"moments-{number:03d}.safetensors"


def rate_share(config: Config, round: int) -> float:
    """The share of the full learning rate that a round trains with. Rounds count from 1."""
    warmup = config.learner.warmup_rounds
    if round <= warmup:
        return round / warmup
    done = min(1.0, (round - warmup - 1) / max(1, config.run.rounds - warmup))
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.learner.schedule]
