"""T2SPO (arXiv 2610.00388): a step's credit is the drop in its predicted distance to success.

1. Play a group of episodes on each of several tasks.
2. Encode the state before every action.
3. Predict each state's distance to success, `d`, with the snapshot that was frozen before this batch.
4. Turn the distances into credit, and add that to the outcome advantage.
5. Only then admit the batch's successes to the history, where state `t` of `T` has the label `T - t`.

The terms of the formula are the keys of `credit`.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from t2spo_ray.config import CreditConfig, EstimatorConfig
from t2spo_ray.method.algorithm import Algorithm
from t2spo_ray.method.estimator.audit import NO_ERRORS, audited
from t2spo_ray.method.estimator.base import Estimator, Labeller
from t2spo_ray.method.estimator.features import cut_off_states, indistinct_share
from t2spo_ray.method.estimator.snapshot import MAX_DISTANCE, Snapshot
from t2spo_ray.method.outcome import next_values, outcome_advantage
from t2spo_ray.method.ppo import PPO
from t2spo_ray.types import Advantages, Batch, Episode, Estimates, Floats, Needs

EPS = 1e-8
NOISE_FLOOR = 1e-3
"""A smaller drop in distance counts as 0, or the rms would scale rounding errors up to full size. Not in the paper."""


class T2SPO(Algorithm):
    """`A_t = A_outcome + c_t`, where `A_outcome` is GRPO's."""

    needs = Needs(estimator=True)

    def advantages(self, batch: Batch) -> Advantages:
        outcome = outcome_advantage(batch.episodes, self.config)
        credit = batch.estimates.credit
        return Advantages(outcome + credit, terms={"the outcome": outcome, "the predicted distance": credit})


class T2SPOPPO(PPO):
    """PPO with `c_t` added to each step's reward, before GAE."""

    needs = Needs(estimator=True, critic=True)

    def shaping(self, batch: Batch) -> Floats:
        return batch.estimates.credit + super().shaping(batch)


class DistanceEstimator(Estimator):
    """Steps 2 to 5, across rounds. It fills `Batch.estimates` for any algorithm that has `Needs(estimator=True)`."""

    def __init__(self, config: EstimatorConfig, credit: CreditConfig, labeller: Labeller, device: str = "cpu") -> None:
        super().__init__(config.resolved(for_values=False), labeller, device)
        self._credit = credit

    def score(self, episodes: list[Episode], hidden: Floats | None = None) -> Estimates:
        rows = self._rows(episodes, hidden)
        self.metrics = indistinct_share(episodes, rows)
        estimates = Estimates.none(episodes)
        snapshot = self.snapshot()
        if snapshot:
            estimates = replace(estimates, distance=snapshot.predict(rows))
        labels = self._labels(episodes, estimates)
        if snapshot:
            known = ~np.isnan(labels)
            errors = self.record.get("errors", NO_ERRORS)
            errors, audit = audited(errors, self.history, rows[known], estimates.distance[known], labels[known])
            self.metrics |= audit
            self.record = {"errors": errors}
            estimates = self._with_credit(snapshot, episodes, rows, estimates.distance)
        self._admit(episodes, rows, labels)
        return estimates

    def _bounds(self) -> tuple[float, float]:
        return 0, max(MAX_DISTANCE, self.history.labels.max())

    def _with_credit(self, snapshot: Snapshot, episodes: list[Episode], rows: Floats, distance: Floats) -> Estimates:
        """The estimates with their credit. Episodes have a `cut_off` only under PPO, whose rule reads that state."""
        cut_offs = cut_off_states(episodes)
        cut_off_distance = snapshot.predict(self._features.rows(cut_offs)) if cut_offs else None
        gate = max(0.0, self.metrics.get("skill", 0.0)) if self._credit.gate_by == "skill" else 1.0
        self.metrics["gate"] = self._credit.gate * gate
        return score_episodes(episodes, distance, self._credit, gate=gate, cut_off_distance=cut_off_distance)


def step_credit(
    distance: ArrayLike,
    next_distance: ArrayLike,
    *,
    success: ArrayLike,
    failure: ArrayLike,
    truncated: ArrayLike,
    mask: ArrayLike,
    gate: ArrayLike = 1.0,
    gamma: float = 1.0,
    weight: float = 1.0,
    clip: float = 3.0,
    optimizer: Literal["grpo", "ppo"] = "grpo",
) -> Floats:
    """The credit `c_t` of every step in a batch.

        F_t = d_t - gamma * d_{t+1}
        c_t = weight * gate * clip(asinh(F_t) / (rms + eps), -clip, clip)

    Each array has one entry per step. `success`, `failure` and `truncated` mark the step that ended its
    episode in that way: success sets `d_{t+1}` to 0, and failure sets `F_t` to 0, as a cut-off does unless
    `optimizer` is "ppo". The rms is over the steps in `mask`, zeroed endings included. A step outside
    `mask`, or one that needs a distance which is not finite, gets 0 and stays out of the rms.
    """
    here = np.asarray(distance, float)
    there = np.asarray(next_distance, float)
    won, lost, cut, valid = (np.asarray(flags, bool) for flags in (success, failure, truncated, mask))
    gates = np.asarray(gate, float)
    per_step = {"next_distance": there, "success": won, "failure": lost, "truncated": cut, "mask": valid}
    for name, array in (per_step | ({"gate": gates} if gates.ndim else {})).items():
        if array.shape != here.shape:
            raise ValueError(f"{name} has shape {array.shape}, but distance has {here.shape}")
    if (won.astype(int) + lost + cut > 1).any():
        raise ValueError("a step can end in only one of success, failure and truncated")
    if not ((gates >= 0) & (gates <= 1)).all():
        raise ValueError("gate must lie in [0, 1]")
    if not (0 <= gamma <= 1 and clip > 0 and np.isfinite(weight)):
        raise ValueError(f"need 0 <= gamma <= 1, clip > 0 and a finite weight: {gamma, clip, weight}")
    if optimizer not in ("grpo", "ppo"):
        raise ValueError(f"optimizer must be 'grpo' or 'ppo', not {optimizer!r}")

    zeroed = lost | cut if optimizer == "grpo" else lost
    there = np.where(won | zeroed, 0.0, there)
    valid = valid & np.isfinite(here) & np.isfinite(there)
    drop = np.where(valid & ~zeroed, here, 0.0) - gamma * np.where(valid, there, 0.0)
    progress = np.arcsinh(drop)
    if not progress.any():
        return np.zeros_like(here)
    rms = np.sqrt(np.mean(progress[valid] ** 2))
    return weight * gates * np.clip(progress / (rms + EPS), -clip, clip)


def score_episodes(
    episodes: list[Episode],
    distance: Floats,
    config: CreditConfig,
    *,
    gate: float = 1.0,
    cut_off_distance: Floats | None = None,
) -> Estimates:
    """The estimates for a batch, given the predicted distance of each of its pre-action states.

    `cut_off_distance` has the distance of the state after each truncated episode. Giving it selects PPO's rule.
    """
    endings = []
    changed = []
    for episode in episodes:
        changed += [before != after for before, after in pairwise(episode.observations)]
        endings += [""] * (len(episode.steps) - 1) + [episode.ending]
    ending = np.array(endings, str)
    next_distance = next_values(distance, episodes, 0.0 if cut_off_distance is None else cut_off_distance)
    predicted = np.isfinite(distance) & np.isfinite(next_distance)
    mask = np.array(changed, bool) & predicted
    is_rounding = np.abs(distance - config.gamma * next_distance) < NOISE_FLOOR
    normalized = step_credit(
        np.where(is_rounding, config.gamma * next_distance, distance),
        next_distance,
        success=ending == "success",
        failure=ending == "failure",
        truncated=ending == "truncated",
        mask=mask,
        optimizer="grpo" if cut_off_distance is None else "ppo",
        gamma=config.gamma,
        clip=config.clip,
    )
    credit = config.weight * config.gate * gate * normalized
    notes = {
        "no_prediction": ~predicted,
        "unchanged": ~mask,
        "failure": ending == "failure",
        "cut_off": (ending == "truncated") & (cut_off_distance is None),
        "no_drop": normalized == 0,
        "gated": credit == 0,
        "clipped": np.abs(normalized) == config.clip,
    }
    return Estimates(distance, mask, credit, np.select([*notes.values()], [*notes], ""))
