"""What the page shows of a run."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import pyarrow.compute as pc

from t2spo_ray.monitoring.report.advantages import rule_of
from t2spo_ray.monitoring.report.encoding import Json, rounded, shortened
from t2spo_ray.monitoring.report.habits import Habits
from t2spo_ray.monitoring.report.sampling import sampled_rounds, whole_rounds
from t2spo_ray.monitoring.report.stored import StoredRound, StoredRun
from t2spo_ray.runs.episode_file import decode_faults
from t2spo_ray.runs.folder import RunFolder

MAX_FAULT = 1000
METRICS = [
    *("eval/success", "eval/score", "train/success", "train/score", "train/episode_steps"),
    *("train/malformed", "train/inadmissible", "train/reply_cut", "train/errors", "train/set_aside"),
    *("eval/errors", "eval/set_aside", "credit/mean_abs", "credit/share"),
    *("policy/outcome_mean_abs", "policy/entropy", "policy/explained_variance"),
    *("estimator/error", "estimator/error_step_only", "estimator/skill", "estimator/skill_labels", "estimator/gate"),
    *("teacher/kl", "estimator/trust", "estimator/correlation", "estimator/history_rows"),
]
"""The metrics that the page draws, or quotes as the cause of a step's credit."""


def describe(run: RunFolder, name: str, budget: int, rounds: Sequence[int] = ()) -> Json:
    """A run's data for the page, with about `budget` characters of episodes, or else with all those of `rounds`."""
    stored = StoredRun(run)
    shown = []
    predictions = defaultdict(list)
    habits = Habits()
    for round, groups in whole_rounds(stored, rounds) if rounds else sampled_rounds(stored, budget):
        if groups:
            faults = [each | {"fault": shortened(each["fault"], MAX_FAULT)} for each in decode_faults(round.steps)]
            shown.append(
                {"number": round.number, "tasks": round.tasks(), "groups": groups, "faults": faults} | _settings(round)
            )
        habits.count(round)
        for left, distance in _distances_in_successes(round):
            predictions[left].append(distance)
    config = stored.config
    lines = stored.metrics.values()
    return {
        "name": name,
        "command": shlex.join(["t2spo", "report", str(run)]),
        "env": config.env.name,
        "seed": config.run.seed,
        "planned": config.run.rounds,
        "played": stored.played,
        "logged": [*stored.metrics],
        "metrics": {
            key: rounded(line.get(key, np.nan) for line in lines)
            for key in METRICS
            if any(key in line for line in lines)
        },
        "distances": [
            [left, *rounded(np.quantile(predictions[left], [0.1, 0.5, 0.9]))] for left in sorted(predictions)
        ],
        "habits": habits.describe(),
        "rounds": sorted(shown, key=lambda round: -round["number"]),
    }


def _settings(round: StoredRound) -> Json:
    """The settings that the page quotes. They are given by round, since a resume may change them."""
    config = round.config
    return {
        "algorithm": config.algorithm.name,
        "rule": rule_of(config.algorithm),
        "credit": config.credit.model_dump(),
        "minSupport": config.estimator.min_support,
        "seeded": bool(config.estimator.seed_episodes),
        "penalty": config.algorithm.malformed_penalty,
        "feedback": config.algorithm.feedback,
    }


def _distances_in_successes(round: StoredRound) -> list[tuple[int, float]]:
    """For each step of the round's successes that has a prediction: the steps really left, and the prediction."""
    won = round.steps.select(["group", "member", "distance"]).filter(pc.equal(round.steps["ending"], "success"))
    found: list[tuple[int, float]] = []
    for _, rows in groupby(won.to_pylist(), key=lambda row: (row["group"], row["member"])):
        found += enumerate(reversed([row["distance"] for row in rows]), 1)
    return [(left, distance) for left, distance in found if np.isfinite(distance)]
