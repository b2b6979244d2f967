"""Step credit: the drop in predicted distance to success, normalized over the batch."""

from itertools import pairwise
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike

from t2spo_ray.types import Episode, Estimates, Floats

if TYPE_CHECKING:
    from t2spo_ray.config import CreditConfig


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
    eps: float = 1e-8,
    optimizer: Literal["grpo", "ppo"] = "grpo",
    noise_floor: float = 0.0,
) -> Floats:
    """The credit `c_t` of every step in a batch.

        F_t = d_t - gamma * d_{t+1}
        c_t = weight * gate * clip(asinh(F_t) / (rms + eps), -clip, clip)

    Each array has one entry per step. `success`, `failure` and `truncated` mark the step that ended its
    episode in that way: success sets `d_{t+1}` to 0, and failure sets `F_t` to 0, as a cut-off does unless
    `optimizer` is "ppo". The rms is over the steps in `mask`, zeroed endings included. A step outside
    `mask`, or one that needs a distance which is not finite, gets 0 and stays out of the rms.

    `noise_floor` is not the paper's: a smaller `|F_t|` counts as 0, since the rms would otherwise scale
    a batch of rounding errors up to full size.
    """
    here, there = np.asarray(distance, float), np.asarray(next_distance, float)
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
    if not (0 <= gamma <= 1 and clip > 0 and eps >= 0 and np.isfinite(weight)):
        raise ValueError(f"need 0 <= gamma <= 1, clip > 0, eps >= 0 and a finite weight: {gamma, clip, eps, weight}")
    if optimizer not in ("grpo", "ppo"):
        raise ValueError(f"optimizer must be 'grpo' or 'ppo', not {optimizer!r}")

    zeroed = lost | cut if optimizer == "grpo" else lost
    there = np.where(won | zeroed, 0.0, there)
    valid = valid & np.isfinite(here) & np.isfinite(there)
    drop = np.where(valid & ~zeroed, here, 0.0) - gamma * np.where(valid, there, 0.0)
    progress = np.arcsinh(np.where(np.abs(drop) < noise_floor, 0.0, drop))
    if not progress.any():
        return np.zeros_like(here)
    rms = np.sqrt(np.mean(progress[valid] ** 2))
    return weight * gates * np.clip(progress / (rms + eps), -clip, clip)


def score_episodes(
    episodes: list[Episode],
    distance: Floats,
    config: "CreditConfig",
    *,
    gate: Floats | float = 1.0,
    cut_off_distance: Floats | None = None,
) -> Estimates:
    """The estimates for a batch, given the predicted distance of each of its pre-action states.

    `cut_off_distance` has the distance of the state after each truncated episode. Giving it selects PPO's rule.
    """
    endings, changed = [], []
    for episode in episodes:
        seen = [step.observation for step in episode.steps] + [episode.final_observation]
        changed += [before != after for before, after in pairwise(seen)]
        endings += [""] * (len(episode.steps) - 1) + [episode.ending]
    ending = np.array(endings, str)
    next_distance = np.where(ending == "", np.roll(distance, -1), 0.0)
    if cut_off_distance is not None:
        next_distance[ending == "truncated"] = cut_off_distance
    predicted = np.isfinite(distance) & np.isfinite(next_distance)
    mask = np.array(changed, bool) & predicted
    normalized = step_credit(
        distance,
        next_distance,
        success=ending == "success",
        failure=ending == "failure",
        truncated=ending == "truncated",
        mask=mask,
        optimizer="grpo" if cut_off_distance is None else "ppo",
        **config.model_dump(include={"gamma", "clip", "eps", "noise_floor"}),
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
