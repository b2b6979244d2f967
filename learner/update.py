"""The learner's two stages of a round: reading a batch, and updating the policy on it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from learner.agreement import require_agreement
from learner.batching import Row, plan_minibatches, token_weights
from learner.critic import Critic
from learner.hidden import HiddenStates
from learner.logprobs import ForwardPass
from learner.loss import LOSSES, importance, is_clipped, k3, load_loss
from learner.model import TrainableModel
from learner.optimizer import Optimizer, rate_share
from learner.ranks import Ranks
from learner.readings import ReadPass, reading_type
from t2spo_ray.config import Config
from t2spo_ray.modeling.policy import Weights, host_copies, in_buckets, indices, load_policy, on_device
from t2spo_ray.modeling.vision import load_tower
from t2spo_ray.runs.schedule import derive_seed
from t2spo_ray.types import Episode, Flags, Floats, Metrics, Needs, Readings, ScoredBatch, Step, steps_of

CLOSE_SAMPLER_GAP = 0.02
"""In nats. Up to this mean gap, `old_logprobs=auto` uses the sampler's. It is a tenth of the default clip range."""


@dataclass(frozen=True)
class PreparedBatch:
    """A round's steps, and what stays fixed about each of them during the pass."""

    rows: list[Row]
    advantage: Floats
    old: list[Tensor]
    reference: list[Tensor] | None
    sampled: list[Tensor]
    """The engine's log-probabilities."""
    token_weight: Floats | None = None
    """By row, the relative weight of each of its tokens in the loss. None if all weigh the same."""
    stale: bool = False
    """Whether older weights sampled any of the steps."""
    token_advantage: list[Tensor] | None = None
    """By row, what is added to `advantage` for each token."""

    @cached_property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each row's reply."""
        return np.array([len(row.reply) for row in self.rows])


class Learner:
    """The policy under training, with its optimizer, reference and critic.

    With several ranks, each has one of these, and all get the same calls with the same episodes.
    """

    def __init__(self, folder: Path, config: Config, needs: Needs, device: str = "cpu") -> None:
        self.folder = folder
        """The starting policy's files, which may be gone once the learner is built."""
        self.config = config
        self.needs = needs
        torch.manual_seed(config.run.seed)  # adapters start at random
        self.ranks = Ranks(device)
        model = load_policy(folder, "cpu", trust=config.model.trust_remote_code)
        self.policy = TrainableModel(model, config, self.ranks, needs, load_tower(folder, config.model, device))
        self._optimizer = Optimizer(self.policy, config.learner, self.ranks)
        self.critic = Critic(folder, config, self.ranks, needs, self.policy.tower) if needs.critic else None
        self._readings = {name: reading_type(name)(self) for name in needs.readings}
        self._loss = load_loss(config.algorithm)
        self.version = 0
        """The number of rounds trained."""
        self._steps_at_version = 0

    def read(self, episodes: list[Episode]) -> Readings:
        """The readings of a round's episodes that the algorithm, its estimator and the KL term need."""
        batch = ReadPass(self, episodes)
        with torch.no_grad():
            return {name: reading.read(batch) for name, reading in self._readings.items()}

    def update(self, scored: ScoredBatch) -> Metrics:
        """Train on a round's steps with their advantages, and return the metrics."""
        config = self.config
        steps = steps_of(scored.episodes)
        if not steps:
            return {}
        ages = [self.version - step.version for step in steps]
        if min(ages) < 0 or max(ages) > config.rollout.staleness:
            raise RuntimeError(f"steps sampled by weights {min(ages)} to {max(ages)} rounds old reached the learner")
        minibatches = [part for epoch in range(config.learner.epochs) for part in self._plan(scored.episodes, epoch)]
        share = rate_share(config, self.version + 1)
        for optimizer in self.optimizers.values():
            optimizer.scale_rate(share)

        batch = self._prepare(scored)
        first, metrics = self._first_minibatch(batch, minibatches[0])
        self._find_old_logprobs(batch, minibatches[0], metrics.get("sampler_gap", math.inf))
        reports = []
        applied = []
        for chosen in minibatches:
            report = first if chosen is minibatches[0] else self.accumulate(batch, chosen)
            norm = self._optimizer.step(report["loss"])
            if norm is not None:
                reports.append(report | {"grad_norm": norm})
                applied.append(chosen)
        tokens = [int(batch.lengths[chosen].sum()) for chosen in applied]
        weights = {"entropy": tokens, "kl": tokens, "clip_share": [*map(len, applied)] if self.critic else tokens}
        if reports:
            metrics |= {key: fmean([report[key] for report in reports], weights.get(key)) for key in reports[0]}
        if self.critic:
            assert scored.advantages.value_targets is not None
            prompts = [row.prompt for row in batch.rows]
            values = scored.readings["critic"][: len(prompts)]
            metrics |= self.critic.fit(prompts, values, scored.advantages.value_targets, minibatches)
        if self.policy.tower:
            self.policy.tower.trim()
        self.version += 1
        self._steps_at_version = self._optimizer_steps()

        metrics = {f"policy/{key}": float(value) for key, value in metrics.items() if np.isfinite(value)}
        return metrics | {
            "policy/skipped_steps": len(minibatches) - len(reports),
            "policy/lr": share * config.learner.lr,
            "policy/version": self.version,
            "system/staleness": max(ages),
        }

    def check_probe(self, steps: list[Step]) -> None:
        """Refuse an engine whose log-probabilities for these steps are not those of the present weights."""
        ours = torch.cat(self.logprobs(Row.of_steps(steps))).cpu().numpy()
        theirs = np.concatenate([step.reply.logprobs for step in steps])
        require_agreement(float(np.abs(ours - theirs).mean()), self.config, "on a probe after the weight transfer")

    def is_at(self, version: int) -> bool:
        """Whether the weights are exactly those after that many rounds. A broken update may have moved them."""
        return (self.version, self._steps_at_version) == (version, self._optimizer_steps())

    def accumulate(
        self, batch: PreparedBatch, chosen: Sequence[int], first_pass: list[Tensor] | None = None
    ) -> Metrics:
        """Add the gradient of the mean loss over the chosen rows, and return the means of its terms.

        While the weights are still the old ones, `first_pass` takes this rank's log-probabilities, by row.
        """
        algorithm = self.config.algorithm
        policy = self.policy
        lengths = batch.lengths
        tokens = int(lengths[[*chosen]].sum())  # of the mini-batch, however it is split
        units = len(chosen) if self.critic else tokens
        weight = self._loss_weights(batch, [*chosen])
        sums: dict[str, Tensor] = {}
        computed = self._with_gradient(batch, chosen)
        for group, is_real in policy.microbatches(batch.rows, computed):
            rows = [batch.rows[index] for index in group]
            logprob, entropy = policy.forward.replies(policy.model, rows, self.config.rollout.temperature)
            old = torch.cat([batch.old[index] for index in group])
            if first_pass is not None and is_real:
                _scatter(logprob.detach(), first_pass, group)
                old = old if self._old_is_sampler(batch) else logprob.detach()
            loss, clipped = self._policy_loss(batch, group, logprob, old)
            terms = {"entropy": entropy.sum() / tokens, "clip_share": clipped.sum() / units}
            penalty = -algorithm.entropy * entropy if algorithm.entropy else torch.zeros_like(entropy)
            if batch.reference is not None:
                kl = k3(logprob, torch.cat([batch.reference[index] for index in group]))
                terms["kl"] = kl.sum() / tokens
                penalty = penalty + algorithm.kl * kl
            if self.critic:  # a turn's log-ratio is a sum over its tokens, so its KL and entropy are too
                loss = (loss.sum() + penalty.sum()) / units
            else:
                each = np.repeat(weight[group], lengths[group])
                loss = ((loss + penalty) * on_device(each, policy.device)).sum()
            (loss * (is_real * self.ranks.size)).backward()  # FSDP takes the mean over ranks
            for name, term in (terms | {"loss": loss}).items():
                sums[name] = sums.get(name, 0) + term.detach().double() * is_real
        means = dict(zip(sums, self.ranks.sum(torch.stack([*sums.values()])).tolist(), strict=True))
        # A skipped row has no pass. The surprise of its sampled tokens is an unbiased estimate of their entropy.
        if skipped := sorted({*chosen} - {*computed}):
            means["entropy"] -= torch.cat([batch.sampled[index] for index in skipped]).sum().item() / tokens
        return means

    @torch.no_grad()
    def logprobs(
        self,
        rows: list[Row],
        chosen: Sequence[int] | None = None,
        model: nn.Module | None = None,
        hidden: HiddenStates | None = None,
        forward: ForwardPass | None = None,
    ) -> list[Tensor]:
        """The log-probabilities of each row's reply tokens, by default under the policy; zeros for rows not chosen.

        Another `model` must be set up as the policy is, or come with its own `forward`. `hidden` collects its hidden
        states from the same passes.
        """
        model = self.policy.model if model is None else model
        forward = forward or self.policy.forward
        lengths = [len(row.reply) for row in rows]
        every = torch.zeros(sum(lengths), device=self.policy.device)
        found = [*every.split(lengths)]
        chosen = range(len(rows)) if chosen is None else chosen
        wanted = [index for index in chosen if hidden or rows[index].unforced.size]
        temperature = self.config.rollout.temperature
        for group, is_real in self.policy.microbatches(rows, wanted, forward) if wanted else ():
            with hidden.of_pass(model, group, is_real) if hidden else nullcontext():
                logprob, _ = forward.replies(model, [rows[index] for index in group], temperature)
            if is_real:
                _scatter(logprob, found, group)
        return [*self.ranks.sum(every).split(lengths)]

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The policy's whole weights, one at a time, in the engines' precision."""
        return self.policy.weights(self.policy.forward.dtype)

    def buckets(self) -> Iterator[Weights]:
        """The weights on the CPU, in pieces of `learner.bucket_mib`."""
        return in_buckets(host_copies(self.weights()), self.config.learner.bucket_mib << 20)

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """The optimizers, by their folders in a checkpoint."""
        return {"optimizer": self._optimizer} | ({"critic/optimizer": self.critic.optimizer} if self.critic else {})

    def _plan(self, episodes: list[Episode], epoch: int) -> list[list[int]]:
        """The mini-batches of one pass."""
        config = self.config
        return plan_minibatches(
            episodes,
            config.learner.minibatch,
            derive_seed(config.run.seed, "order", self.version) + epoch,
            whole=config.env.context != "window",
            by_group=config.learner.shuffle == "groups",
        )

    def _prepare(self, scored: ScoredBatch) -> PreparedBatch:
        """The batch as tensors. The old policy's log-probabilities start as the sampler's."""
        steps = steps_of(scored.episodes)
        sampled = self._tensors([step.reply.logprobs for step in steps])
        per_token = scored.advantages.per_token
        return PreparedBatch(
            rows=Row.of_steps(steps),
            advantage=scored.advantages.per_step,
            old=[each.clone() for each in sampled],
            reference=self._tensors(scored.readings["reference"]) if self.config.algorithm.kl else None,
            sampled=sampled,
            token_weight=token_weights(scored.episodes, self.config.algorithm.loss_mean),
            stale=any(step.version < self.version for step in steps),
            token_advantage=None if per_token is None else self._tensors([*map(np.asarray, per_token)]),
        )

    def _old_is_sampler(self, batch: PreparedBatch) -> bool:
        """Whether the sampler's log-probabilities serve as the old policy's, however large the gap is.

        Never for off-policy steps: the clip would then pull the policy back towards older weights.
        """
        return self.config.learner.old_logprobs == "sampler" and not batch.stale

    def _first_minibatch(self, batch: PreparedBatch, chosen: list[int]) -> tuple[Metrics, Metrics]:
        """Accumulate the first mini-batch, and return its means and the sampler's gap.

        The weights have not moved yet, so its training pass is also its old-policy pass.
        """
        first_pass = [torch.zeros_like(each) for each in batch.old]
        report = self.accumulate(batch, chosen, first_pass)
        measured = self._with_gradient(batch, sorted(chosen))
        if not measured:
            return report, {}
        ours = self.ranks.sum(torch.cat([first_pass[index] for index in measured]))
        gap = (ours - torch.cat([batch.sampled[index] for index in measured])).abs()
        if not self._old_is_sampler(batch):
            _scatter(ours, batch.old, measured)
        if not batch.stale:
            require_agreement(gap.mean().item(), self.config, f"in round {self.version + 1}")
        name = "stale_gap" if batch.stale else "sampler_gap"
        return report, {name: gap.mean().item(), f"{name}_max": gap.max().item()}

    def _find_old_logprobs(self, batch: PreparedBatch, done: list[int], sampler_gap: float) -> None:
        """Put our own log-probabilities into `batch.old` for the other rows, as `learner.old_logprobs` asks."""
        is_close = self.config.learner.old_logprobs == "auto" and sampler_gap <= CLOSE_SAMPLER_GAP
        if is_close or self._old_is_sampler(batch):
            return
        needed = sorted({*np.flatnonzero(self._in_policy_loss(batch)).tolist()} - {*done})
        found = self.logprobs(batch.rows, needed)
        for index in needed:
            batch.old[index] = found[index]

    def _tensors(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        """The arrays on the device, moved there in one copy."""
        return [*torch.tensor(np.concatenate(arrays), device=self.policy.device).split([*map(len, arrays)])]

    def _loss_weights(self, batch: PreparedBatch, chosen: list[int]) -> Floats:
        """By row, the factor of each of its tokens in the loss of this mini-batch."""
        weight = np.ones(len(batch.rows)) if batch.token_weight is None else batch.token_weight
        if self.config.algorithm.loss_mean == "constant":
            return weight / (len(chosen) * self.config.rollout.max_reply_tokens)
        return weight / (weight * batch.lengths)[chosen].sum()

    def _optimizer_steps(self) -> int:
        return sum(optimizer.steps for optimizer in self.optimizers.values())

    def _in_policy_loss(self, batch: PreparedBatch) -> Flags:
        """By row, whether it has a part in the policy loss. The built-in losses are 0 for an advantage of 0."""
        return (batch.advantage != 0) | (batch.token_advantage is not None or self.config.algorithm.loss not in LOSSES)

    def _with_gradient(self, batch: PreparedBatch, chosen: Sequence[int]) -> list[int]:
        """The chosen rows that can have a gradient, or a part in the loss."""
        everywhere = self.config.algorithm.kl or self.config.algorithm.entropy
        in_loss = self._in_policy_loss(batch)
        return [index for index in chosen if in_loss[index] or (everywhere and batch.rows[index].unforced.size)]

    def _policy_loss(
        self, batch: PreparedBatch, group: list[int], logprob: Tensor, old: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The loss, and whether it was clipped: for each token, or with a critic for each turn."""
        algorithm = self.config.algorithm
        lengths = batch.lengths[group].tolist()

        def by_step(flat: Tensor) -> Tensor:
            padded = pad_sequence([*flat.split(lengths)], batch_first=True)
            return padded.sum(1, keepdim=True) if self.critic else padded

        mask = by_step(torch.ones_like(old)) > 0
        sampled = by_step(torch.cat([batch.sampled[index] for index in group]))
        logprob = by_step(logprob)
        old = by_step(old)
        advantage = on_device(batch.advantage[group, None], self.policy.device)
        if batch.token_advantage is not None:
            advantage = advantage + by_step(torch.cat([batch.token_advantage[index] for index in group]))
        loss = self._loss(logprob, old, advantage, mask) * importance(old, sampled, algorithm.importance_cap)
        clipped = is_clipped(logprob.detach() - old, advantage, mask, algorithm)
        # Not `loss[mask]`, whose size a GPU would have to report before the backward pass could be queued.
        widths = np.ones_like(lengths) if self.critic else np.array(lengths)
        inside = indices(np.flatnonzero(np.arange(mask.shape[1]) < widths[:, None]), self.policy.device)
        return loss.flatten()[inside], clipped.flatten()[inside]


def _scatter(flat: Tensor, by_row: list[Tensor], group: list[int]) -> None:
    for index, values in zip(group, flat.split([len(by_row[index]) for index in group]), strict=True):
        by_row[index].copy_(values)
