"""The advantages that a group was trained with, split into their outcome and step parts."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.method.gigpo import GiGPO
from t2spo_ray.method.outcome import outcome_advantage
from t2spo_ray.method.registry import load_algorithm
from t2spo_ray.monitoring.report.stored import StoredGroup
from t2spo_ray.types import Batch, Episode, Estimates, Floats

ROUNDING = 1e-9
Rule = Literal["outcome", "distance", "value", "gigpo", "graph", "critic", "teacher", "own"]
RULES: dict[str, Rule] = {
    "grpo": "outcome",
    "rloo": "outcome",
    "t2spo": "distance",
    "t2spo-gae": "value",
    "gigpo": "gigpo",
    "t2spo-gigpo": "gigpo",  # in stored runs
    "graph": "graph",
    "t2spo-graph": "graph",
    "ppo": "critic",
    "t2spo-ppo": "critic",
    "distill": "teacher",
}
"""What tells a step from the others of its episode, by algorithm. The page explains each rule in its own way."""


@dataclass(frozen=True)
class Split:
    """Each step's advantage, and its two parts. Whatever is not known is None, and `source` says why."""

    source: Literal["stored", "recomputed", "not_stored"]
    advantage: Floats | None = None
    outcome: Floats | None = None

    @property
    def step_part(self) -> Floats | None:
        """The advantage less its outcome part."""
        if self.advantage is None or self.outcome is None:
            return None
        rest = self.advantage - self.outcome
        return np.where(np.abs(rest) < ROUNDING, 0.0, rest)


def rule_of(config: AlgorithmConfig) -> Rule:
    """The algorithm's entry in `RULES`, or `own` for a user's."""
    return RULES.get(config.name, "own")


def _as_trained(group: StoredGroup) -> list[Episode]:
    """Up to 0.3.0, a success whose last step had no reward was trained with 1 more."""
    had_bonus = group.steps["states_success"].null_count
    return [
        each.with_score(each.score + 1) if had_bonus and each.success and not each.steps[-1].reward else each
        for each in group.episodes
    ]


def split_advantages(group: StoredGroup, config: AlgorithmConfig) -> Split:
    """The group's advantages. A user's algorithm is never run, since a run folder may be anyone's."""
    rule = rule_of(config)
    advantage = group.numbers("advantage")
    if group.is_format_1:
        # Runs of that format scaled penalties, and scores that hardly differ, in another way.
        same_formula = config.feedback == "success" and not group.numbers("malformed").any()
        if rule in ("critic", "own") or not same_formula:
            return Split("not_stored")
        without_credit = GiGPO(config) if rule == "gigpo" else load_algorithm(config)
        batch = Batch(group.episodes, Estimates.none(group.episodes))
        advantage = without_credit.advantages(batch).per_step + group.estimates.credit
    elif np.isnan(advantage).any():
        return Split("not_stored")
    if rule in ("critic", "teacher"):
        return Split("stored", advantage)
    if rule in ("gigpo", "own"):  # whose step part is not the stored credit
        outcome = outcome_advantage(_as_trained(group), config)
    else:
        outcome = advantage - group.estimates.credit
    return Split("recomputed" if group.is_format_1 else "stored", advantage, outcome)
