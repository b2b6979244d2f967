"""The baseline: verl-agent's procedure for a round, on our own engine, attention and loss."""

import asyncio
import copy
import math
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from actors.rollout.engines import UpdatableEngine
from benchmarks.workload import Workload
from learner.activations import enable_gradient_checkpointing
from learner.loss import k3, surrogate
from t2spo_ray.config import Config
from t2spo_ray.method.outcome import outcome_advantage
from t2spo_ray.modeling.packing import Pack, enable_packing
from t2spo_ray.modeling.policy import in_buckets, load_policy
from t2spo_ray.runs.schedule import derive_seed
from t2spo_ray.types import Episode, Step


class Lockstep:
    def __init__(self, folder: Path, config: Config, device: str, rows: int | None = None) -> None:
        self._rows = rows
        self._config, self._dtype = config, getattr(torch, config.model.dtype)
        self.model = load_policy(folder, device)
        enable_packing(self.model)
        self._reference = copy.deepcopy(self.model).requires_grad_(False)
        enable_gradient_checkpointing(self.model)
        settings = config.learner
        self._adam = torch.optim.AdamW(
            self.model.parameters(), settings.lr, weight_decay=settings.weight_decay, fused=True
        )

    async def play(self, engine: UpdatableEngine, work: Workload) -> list[Episode]:
        """All episodes take each step together, finished ones too, after a copy of the weights."""
        lengths, steps = work.lengths(), []
        for step in range(max(lengths)):
            await engine.load(self._buckets())
            steps.append(await asyncio.gather(*(engine.generate(work.request(at, step)) for at in range(len(lengths)))))
        return [work.episode(at, [replies[at] for replies in steps[:length]]) for at, length in enumerate(lengths)]

    def update(self, episodes: list[Episode]) -> None:
        """An old-policy pass, a reference pass, and a training pass that recomputes its activations."""
        config, algorithm = self._config, self._config.algorithm
        steps, advantage = [step for each in episodes for step in each.steps], outcome_advantage(episodes, algorithm)
        order = np.random.default_rng(derive_seed(config.run.seed, "order", 0)).permutation(len(steps))
        parts = [
            [*self._split(steps, part)]
            for part in np.array_split(order, math.ceil(len(order) / config.learner.minibatch))
        ]
        with torch.no_grad():
            old, reference = (
                {group: self._logprobs(model, [steps[at] for at in group])[0] for part in parts for group in part}
                for model in (self.model, self._reference)
            )
        for part in parts:
            tokens = sum(len(steps[at].reply.ids) for group in part for at in group)
            for group in part:
                logprob, entropy = self._logprobs(self.model, [steps[at] for at in group], entropy=True)
                each = logprob.new_tensor(np.repeat(advantage[[*group]], [len(steps[at].reply.ids) for at in group]))
                loss = surrogate(logprob - old[group], each, algorithm)
                (
                    (loss + algorithm.kl * k3(logprob, reference[group]) - algorithm.entropy * entropy).sum() / tokens
                ).backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), config.learner.max_grad_norm)
            self._adam.step()
            self._adam.zero_grad()

    async def _buckets(self) -> AsyncIterator[bytes]:
        weights = ((name, weight.detach().to(self._dtype)) for name, weight in self.model.named_parameters())
        for bucket in in_buckets(weights, self._config.learner.bucket_mib << 20):
            yield safetensors.torch.save(bucket)

    def _split(self, steps: list[Step], chosen: np.ndarray) -> Iterator[tuple[int, ...]]:
        group: list[int] = []
        tokens = 0
        for at in chosen.tolist():
            tokens += (size := len(steps[at].prompt) + len(steps[at].reply.ids))
            is_full = len(group) == self._rows if self._rows else tokens > self._config.learner.microbatch_tokens
            if is_full and group:
                yield tuple(group)
                group, tokens = [], size
            group.append(at)
        yield tuple(group)

    def _logprobs(self, model: nn.Module, steps: list[Step], *, entropy: bool = False) -> tuple[Tensor, Tensor]:
        """Rows end to end, with no padding and nothing shared, and logits at every position."""
        rows, device = [np.concatenate([step.prompt, step.reply.ids]) for step in steps], self.model.device
        lengths = torch.tensor([*map(len, rows)], device=device)
        filled = torch.arange(int(lengths.max()), device=device) < lengths[:, None]
        row, position = filled.nonzero().T
        tokens = torch.tensor(np.concatenate(rows), dtype=torch.long, device=device)
        paths = (filled.ravel().cumsum(0) - 1).view_as(filled)
        pack = Pack(
            [],
            tokens[None],
            position[None],
            paths,
            filled.ravel().nonzero()[:, 0],
            torch.arange(len(rows), device=device),
        )
        with torch.autocast(device.type, self._dtype, enabled=self._dtype != torch.float32):
            distribution = model(**pack.arguments, use_cache=False).logits[0].float().log_softmax(dim=-1)
        starts = lengths.new_tensor([len(step.prompt) - 1 for step in steps])
        kept = (position >= starts[row]) & (position < lengths[row] - 1)
        logprob = distribution.gather(1, tokens.roll(-1)[:, None])[kept, 0]
        return logprob, -(distribution.exp() * distribution).sum(dim=-1)[kept] if entropy else torch.zeros_like(logprob)
