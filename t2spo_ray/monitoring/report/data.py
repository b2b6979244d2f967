"""What the page shows of a run."""

import shlex
from collections.abc import Sequence

from t2spo_ray.errors import ConfigError
from t2spo_ray.monitoring.report.encoding import Json, rounded
from t2spo_ray.monitoring.report.habits import Habits
from t2spo_ray.monitoring.report.sampling import Sample
from t2spo_ray.monitoring.report.tokens import find_tokenizer
from t2spo_ray.runs.folder import CONFIG, RunFolder


def describe(run: RunFolder, budget: int, whole: Sequence[int] = ()) -> Json:
    """A run's data for the page, with about `budget` characters of episodes, or else all those of the rounds `whole`.

    Its metrics and habits are those of the whole run either way.
    """
    config = run.config()
    if config is None:
        raise ConfigError(f"{run} is not a run folder: it has no {CONFIG}")
    sample = Sample(run, find_tokenizer(run, config.model), budget, whole)
    rounds = [round for _, round in sample.rounds("eval")]
    habits = Habits()
    for steps, round in sample.rounds("train"):
        habits.count(steps, {group["number"] for group in round["groups"]})
        rounds.append(round)
    lines = {int(line["round"]): line for line in run.metrics()}
    keys = sorted({key for line in lines.values() for key in line})
    return {
        "command": shlex.join(["t2spo", "report", str(run)]),
        "env": config.env.name,
        "model": config.model.name,
        "seed": config.run.seed,
        "planned": 0 if is_evaluation(run) else config.run.rounds,
        "logged": [*lines],
        "metrics": {key: [rounded(line.get(key)) for line in lines.values()] for key in keys},
        "habits": habits.describe(),
        "rounds": sorted(rounds, key=lambda round: -round["number"]),
    }


def is_evaluation(run: RunFolder) -> bool:
    """Whether a folder has only held-out episodes. No algorithm has shaped them, so it is an arm of its own."""
    return bool(run.played("eval")) and not run.played("train")
