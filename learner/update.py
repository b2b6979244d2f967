"""One round's update: a pass of the clipped surrogate over the batch."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, nn

from learner.batching import Row, plan_minibatches, token_weights
from learner.critic import Critic
from learner.loss import importance, k3, surrogate
from learner.model import TrainableModel
from learner.optimizer import Optimizer, rate_share
from learner.ranks import Ranks
from t2spo_ray import types  # `Batch` in this module is a released name for `PreparedBatch`
from t2spo_ray.config import Config
from t2spo_ray.method.outcome import outcome_advantage
from t2spo_ray.method.registry import checked_advantages, load_algorithm
from t2spo_ray.modeling.policy import Weights, in_buckets, load_policy
from t2spo_ray.runs.schedule import derive_seed
from t2spo_ray.types import Advantages, Episode, Estimates, Floats, Metrics, Step

MAX_SAMPLER_GAP = 0.02
"""In nats. Up to this mean gap, a tenth of the default clip range, `auto` takes the sampler for the old policy."""


@dataclass(frozen=True)
class PreparedBatch:
    """A round's steps, and what stays fixed about each of them during the pass."""

    rows: list[Row]
    advantage: Floats
    old: list[Tensor]
    reference: list[Tensor] | None
    sampled: list[Tensor] | None = None
    """The engine's log-probabilities, if older weights played."""
    token_weight: Floats | None = None
    """By row, the relative weight of each of its tokens in the loss. None if all weigh the same."""

    @cached_property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each row's reply."""
        return np.array([len(row.reply) for row in self.rows])


class Learner:
    """The policy under training, with its optimizer, reference and critic.

    With several ranks, each has one of these, and all get the same calls with the same episodes.
    """

    def __init__(self, folder: Path, config: Config, device: str = "cpu") -> None:
        self._config, algorithm = config, config.algorithm
        self._algorithm = load_algorithm(algorithm)
        torch.manual_seed(config.run.seed)  # adapters start at random
        self.ranks = ranks = Ranks(device)
        self.policy = TrainableModel(
            load_policy(folder, "cpu", trust=config.model.trust_remote_code),
            config,
            ranks,
            keep_reference=algorithm.kl > 0,
            has_critic=self._algorithm.needs.critic,
        )
        self._optimizer = Optimizer(self.policy, config.learner, ranks)
        self.critic = Critic(folder, config, ranks) if self._algorithm.needs.critic else None
        self.version = 0
        """The number of rounds trained."""
        self.advantages = Advantages(np.zeros(0))
        """Those of the last update."""
        self._steps_at_version = 0
        self._early: dict[Hashable, Tensor] = {}

    def run_reference(self, steps: Sequence[Step]) -> None:
        """Find the reference's log-probabilities for some steps of the next batch, so that `update` need not."""
        rows = [*map(Row.of, steps)]
        with self.policy.reference() as model:
            self._early.update(
                zip((row.key for row in rows), self._logprobs(model, rows, range(len(rows))), strict=True)
            )

    def update(self, episodes: list[Episode], estimates: Estimates | Floats) -> Metrics:
        """Train on a round's episodes, and return the metrics. `estimates` may be just the credit of each step."""
        if not isinstance(estimates, Estimates):
            estimates = replace(Estimates.none(episodes), credit=estimates)
        steps = [step for episode in episodes for step in episode.steps]
        if not steps:
            return {}
        versions = sorted({step.version for step in steps})
        if not 0 <= self.version - versions[-1] <= self.version - versions[0] <= self._config.rollout.staleness:
            raise RuntimeError(f"steps sampled by weights {versions} reached the learner at {self.version}")
        config, seed = self._config, derive_seed(self._config.run.seed, "order", self.version)
        whole, by_group = config.env.context != "window", config.learner.shuffle == "groups"
        minibatches = plan_minibatches(episodes, config.learner.minibatch, seed, whole=whole, by_group=by_group)
        share = rate_share(self._config, self.version + 1)
        for optimizer in self.optimizers.values():
            optimizer.scale_rate(share)
        advantages, metrics = self._advantages(types.Batch(episodes, estimates), minibatches)
        self.advantages, advantage = advantages, advantages.per_step

        rows = [*map(Row.of, steps)]
        system: Metrics = {}
        if config.overlaps_reference:
            system["system/early_reference_share"] = fmean(row.key in self._early for row in rows)
        flat = torch.tensor(np.concatenate([step.reply.logprobs for step in steps]), device=self.policy.device)
        sampled, staleness = [*flat.split([len(row.reply) for row in rows])], self.version - versions[0]
        # Older weights' log-probabilities weigh the loss, unless they are themselves the old policy's.
        stale = sampled if staleness and config.learner.old_logprobs != "sampler" else None
        old, weight = [each.clone() for each in sampled], token_weights(episodes, config.algorithm.loss_mean)
        batch = PreparedBatch(rows, advantage, old, self._reference(rows), stale, weight)

        # The first mini-batch needs no old-policy pass, as its training pass is one. It also measures the gap.
        first_pass = [torch.zeros_like(each) for each in sampled]
        report = self.accumulate(batch, minibatches[0], first_pass)
        if first := self._with_gradient(rows, advantage, sorted(minibatches[0])):
            ours = self.ranks.sum(torch.cat([first_pass[index] for index in first]))
            gap, name = (
                (ours - torch.cat([sampled[index] for index in first])).abs(),
                "stale" if staleness else "sampler",
            )
            metrics |= {f"{name}_gap": gap.mean().item(), f"{name}_gap_max": gap.max().item()}
        is_close = metrics.get("sampler_gap", math.inf) <= MAX_SAMPLER_GAP
        if not {"learner": False, "sampler": True, "auto": is_close}[config.learner.old_logprobs]:
            later = [index for part in minibatches[1:] for index in part if advantage[index]]  # else no ratio counts
            found = self.logprobs(rows, later)
            for index in later:
                old[index] = found[index]

        reports = []
        for chosen in minibatches:
            report = report if chosen is minibatches[0] else self.accumulate(batch, chosen)
            if (norm := self._optimizer.step(report["loss"])) is not None:
                reports.append(report | {"grad_norm": norm})
        self.version, self._steps_at_version = self.version + 1, self._optimizer_steps()

        metrics |= {key: fmean([report[key] for report in reports]) for key in (reports[0] if reports else ())}
        named = {f"policy/{key}": value for key, value in metrics.items()}
        named |= {f"algorithm/{key}": value for key, value in advantages.metrics.items()}
        return {key: float(value) for key, value in named.items() if np.isfinite(value)} | {
            "policy/skipped_steps": len(minibatches) - len(reports),
            "policy/lr": share * self._config.learner.lr,
            "policy/version": self.version,
            "system/staleness": staleness,
            **system,
        }

    def is_at(self, version: int) -> bool:
        """Whether the weights are exactly those after that many rounds. A broken update may have moved them."""
        return (self.version, self._steps_at_version) == (version, self._optimizer_steps())

    def prepare(self, rows: list[Row], advantage: Floats) -> PreparedBatch:
        """The rows with their old-policy and reference log-probabilities, from a pass over every row."""
        return PreparedBatch(rows, advantage, self.logprobs(rows), self._reference(rows))

    def accumulate(
        self, batch: PreparedBatch, chosen: Sequence[int], first_pass: list[Tensor] | None = None
    ) -> Metrics:
        """Add the gradient of the mean loss over the chosen rows, and return the means of its terms.

        While the weights are still the old ones, `first_pass` takes this rank's log-probabilities, by row.
        """
        algorithm, policy, lengths = self._config.algorithm, self.policy, batch.lengths
        tokens = int(lengths[[*chosen]].sum())  # of the mini-batch, however it is split
        units, weight = len(chosen) if self.critic else tokens, self._loss_weights(batch, [*chosen])
        sums: dict[str, Tensor] = {}
        for group, is_real in policy.microbatches(batch.rows, self._with_gradient(batch.rows, batch.advantage, chosen)):
            rows = [batch.rows[index] for index in group]
            logprob, entropy = policy.forward.replies(policy.model, rows, self._config.rollout.temperature)
            old = torch.cat([batch.old[index] for index in group])
            if first_pass is not None and is_real:
                _scatter(logprob.detach(), first_pass, group)
                old = old if self._config.learner.old_logprobs == "sampler" else logprob.detach()
            loss, clipped = self._surrogate(batch, group, logprob, old)
            terms = {"entropy": entropy.sum() / tokens, "clip_share": clipped.sum() / units}
            penalty = -algorithm.entropy * entropy if algorithm.entropy else torch.zeros_like(entropy)
            if batch.reference is not None:
                terms["kl"] = (kl := k3(logprob, torch.cat([batch.reference[index] for index in group]))).sum() / tokens
                penalty = penalty + algorithm.kl * kl
            if self.critic:  # a turn's log-ratio is a sum over its tokens, so its KL and entropy are too
                loss = (loss.sum() + penalty.sum()) / units
            else:
                each = np.repeat(weight[group], lengths[group])
                loss = ((loss + penalty) * torch.tensor(each, dtype=torch.float32, device=policy.device)).sum()
            (loss * (is_real * self.ranks.size)).backward()  # FSDP takes the mean over ranks
            for name, term in (terms | {"loss": loss}).items():
                sums[name] = sums.get(name, 0) + term.detach().double() * is_real
        return dict(zip(sums, self.ranks.sum(torch.stack([*sums.values()])).tolist(), strict=True))

    def logprobs(self, rows: list[Row], chosen: Sequence[int] | None = None) -> list[Tensor]:
        """The log-probability of each row's reply tokens under the present weights; zeros for rows not chosen."""
        return self._logprobs(self.policy.model, rows, range(len(rows)) if chosen is None else chosen)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The policy's whole weights, one at a time, in the engines' precision."""
        return self.policy.weights(self.policy.forward.dtype)

    def buckets(self) -> Iterator[Weights]:
        """The weights on the CPU, in pieces of `learner.bucket_mib`."""
        return in_buckets(self.weights(), self._config.learner.bucket_mib << 20)

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """The optimizers, by their folders in a checkpoint."""
        return {"optimizer": self._optimizer} | ({"critic/optimizer": self.critic.optimizer} if self.critic else {})

    def save(self, folder: Path | None, base: str | None = None, *, optimizers: bool = True) -> None:
        """Write the policy, the critic and their optimizers. Only the main rank gives a folder."""
        self.policy.save(folder, base)
        if self.critic:
            self.critic.save(folder and folder / "critic", optimizer=False)
        for name, optimizer in self.optimizers.items() if optimizers else ():
            optimizer.save(folder and folder / name)

    def restore(self, folder: Path | None, version: int, *, optimizers: bool = True) -> None:
        """Read what `save` wrote after round `version`. Only the main rank gives a folder."""
        self.policy.restore(folder)
        if self.critic:
            self.critic.restore(folder and folder / "critic", optimizer=False)
        for name, optimizer in self.optimizers.items() if optimizers else ():
            optimizer.restore(folder and folder / name)
        self.version = version

    def _advantages(self, batch: types.Batch, minibatches: list[list[int]]) -> tuple[Advantages, Metrics]:
        """The algorithm's advantages, and metrics for `policy/`. A critic is asked before them, and trained after."""
        metrics = {"outcome_mean_abs": np.abs(outcome_advantage(batch.episodes, self._config.algorithm)).mean()}
        if not self.critic:
            return checked_advantages(self._algorithm, batch), metrics
        prompts = [step.prompt for step in batch.steps]
        cut_offs = [episode.cut_off.prompt for episode in batch.episodes if episode.cut_off]
        values, bootstrap_values = np.split(self.critic.values(prompts + cut_offs), [len(prompts)])
        advantages = checked_advantages(
            self._algorithm, replace(batch, values=values, bootstrap_values=bootstrap_values)
        )
        assert advantages.value_targets is not None
        return advantages, metrics | self.critic.fit(prompts, values, advantages.value_targets, minibatches)

    def _loss_weights(self, batch: PreparedBatch, chosen: list[int]) -> Floats:
        """By row, the factor of each of its tokens in the loss of this mini-batch."""
        weight = np.ones(len(batch.rows)) if batch.token_weight is None else batch.token_weight
        if self._config.algorithm.loss_mean == "constant":
            return weight / (len(chosen) * self._config.rollout.max_reply_tokens)
        return weight / (weight * batch.lengths)[chosen].sum()

    def _optimizer_steps(self) -> int:
        return sum(optimizer.steps for optimizer in self.optimizers.values())

    def _with_gradient(self, rows: list[Row], advantage: Floats, chosen: Sequence[int]) -> list[int]:
        """The chosen rows that can have a gradient, or a part in the loss."""
        everywhere = self._config.algorithm.kl or self._config.algorithm.entropy
        return [index for index in chosen if advantage[index] or (everywhere and rows[index].unforced)]

    def _surrogate(self, batch: PreparedBatch, group: list[int], logprob: Tensor, old: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and whether the ratio left the clip range: for each token, or with a critic for each turn."""
        algorithm, device = self._config.algorithm, self.policy.device
        turn = torch.tensor(np.repeat(range(len(group)), [len(batch.old[index]) for index in group]), device=device)
        advantage = torch.tensor(batch.advantage[group], dtype=torch.float32, device=device)
        sampled = old if batch.sampled is None else torch.cat([batch.sampled[index] for index in group])
        if self.critic:
            logprob, old, sampled = (torch.zeros_like(advantage).index_add(0, turn, x) for x in (logprob, old, sampled))
        loss = surrogate(
            logprob, old, advantage if self.critic else advantage[turn], algorithm.clip, algorithm.dual_clip
        )
        clipped = ((logprob - old).exp() - 1).abs() > algorithm.clip
        return loss * importance(old, sampled, algorithm.importance_cap), clipped

    def _reference(self, rows: list[Row]) -> list[Tensor] | None:
        if not self._config.algorithm.kl:
            return None
        early = {at: self._early[row.key] for at, row in enumerate(rows) if self._early and row.key in self._early}
        self._early = {}
        with self.policy.reference() as model:
            found = self._logprobs(model, rows, [at for at in range(len(rows)) if at not in early])
        return [early.get(at, each) for at, each in enumerate(found)]

    @torch.no_grad()
    def _logprobs(self, model: nn.Module, rows: list[Row], chosen: Sequence[int]) -> list[Tensor]:
        lengths = [len(row.reply) for row in rows]
        found = [*(every := torch.zeros(sum(lengths), device=self.policy.device)).split(lengths)]
        wanted, temperature = [index for index in chosen if rows[index].unforced], self._config.rollout.temperature
        for group, is_real in self.policy.microbatches(rows, wanted) if wanted else ():
            logprob, _ = self.policy.forward.replies(model, [rows[index] for index in group], temperature)
            if is_real:
                _scatter(logprob, found, group)
        return [*self.ranks.sum(every).split(lengths)]


def _scatter(flat: Tensor, by_row: list[Tensor], group: list[int]) -> None:
    for index, values in zip(group, flat.split([len(by_row[index]) for index in group]), strict=True):
        by_row[index].copy_(values)
