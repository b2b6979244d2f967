"""On-policy distillation: the student plays, and a teacher scores the student's own tokens.

    A_token = teacher_logprob - student_logprob

Its policy gradient is that of the reverse KL, `KL(student || teacher)`, at each position that the student reached.
"""

import math
from dataclasses import replace

import numpy as np

from t2spo_ray.config import TeacherConfig
from t2spo_ray.method.algorithm import Algorithm
from t2spo_ray.types import Advantages, Batch, Metrics, Needs

READINGS = ("teacher", "policy")


class Distill(Algorithm):
    """No advantage from rewards. `with_teacher` adds the teacher's, as it does to any algorithm's."""

    needs = Needs(readings=READINGS)
    ignores = tuple(f"algorithm.{key}" for key in ("success_reward", "malformed_penalty", "normalize_over"))

    def advantages(self, batch: Batch) -> Advantages:
        return Advantages(np.zeros(len(batch.steps)))


def with_teacher(advantages: Advantages, batch: Batch, config: TeacherConfig) -> tuple[Advantages, Metrics]:
    """The advantages with the teacher's added to each token's, and the reverse KL as metrics."""
    gaps = [theirs - ours for theirs, ours in zip(batch.readings["teacher"], batch.readings["policy"], strict=True)]
    depths = [depth for episode in batch.episodes for depth in range(len(episode.steps))]
    round = batch.episodes[0].assignment.round
    weight = config.weight * (max(0, 1 - (round - 1) / config.fade_rounds) if config.fade_rounds else 1)
    limit = math.ceil(round * config.steps_per_round) if config.steps_per_round else math.inf

    kl = -np.concatenate(gaps)
    is_first = np.repeat(depths, [*map(len, gaps)]) == 0
    parts = {"kl": kl, "kl_first_step": kl[is_first], "kl_later_steps": kl[~is_first]}
    metrics = {f"teacher/{name}": float(part.mean()) for name, part in parts.items() if len(part)}
    if weight:
        per_token = [gap * (weight if depth < limit else 0) for gap, depth in zip(gaps, depths, strict=True)]
        if advantages.per_token is not None:
            per_token = [*map(np.add, per_token, advantages.per_token)]
        advantages = replace(advantages, per_token=per_token)
    return advantages, metrics | {"teacher/weight": weight}
