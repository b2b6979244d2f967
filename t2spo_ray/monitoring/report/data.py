"""What the page shows of a run."""

import math
from collections import defaultdict
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from t2spo_ray.runs.episode_file import read_steps
from t2spo_ray.runs.folder import RunFolder

TEXTS = ["observation", "reply", "action"]
COLUMNS = [
    "task",
    "task_type",
    "group",
    "member",
    "ending",
    "score",
    "next_observation",
    *TEXTS,
    "distance",
    "credit",
    "note",
]
STEP_OVERHEAD = 40

Json = dict[str, Any]


def describe(run: RunFolder, name: str, budget: int) -> Json:
    """A run's data for the page, with about `budget` characters of episodes."""
    config, played = run.required_config(), run.played("train")
    rounds, each = _sample(run, played, tasks := config.rollout.tasks, budget)
    groups, predictions = [], defaultdict(list)
    for round in rounds:
        steps = read_steps(*run.episode_file("train", round), COLUMNS)
        shown = steps.filter(pc.less(steps["group"], each)).to_pylist()
        groups += [_group(round, [*rows]) for _, rows in groupby(shown, key=lambda row: row["group"])]
        won = steps.filter(pc.equal(steps["ending"], "success")).select(["group", "member", "distance"]).to_pylist()
        for _, rows in groupby(won, key=lambda row: (row["group"], row["member"])):
            for left, row in enumerate(reversed([*rows]), 1):
                if not math.isnan(row["distance"]):
                    predictions[left].append(row["distance"])
    which = "every round" if rounds == played else f"{len(rounds)} evenly spaced rounds out of {len(played)}"
    return {
        "name": name,
        "about": f"{config.algorithm.name} on {config.env.name}, seed {config.run.seed}",
        "planned": config.run.rounds,
        "metrics": run.metrics(),
        "distances": [
            [left, *np.quantile(found, [0.1, 0.5, 0.9]).tolist()] for left, found in sorted(predictions.items())
        ],
        "groups": groups,
        "sampling": f"{'all' if each == tasks else f'the first {each} of'} {tasks} training groups, from {which}",
    }


def _sample(run: RunFolder, played: list[int], tasks: int, budget: int) -> tuple[list[int], int]:
    """The rounds to show, and how many groups of each. Tasks come in a random order, so the first are a fair sample."""
    probes = played[:: max(1, len(played) // 3)] + played[-1:]
    size = max((_size(read_steps(*run.episode_file("train", round), TEXTS)) for round in probes), default=1)
    if (groups := max(1, budget * tasks // size)) >= len(played):
        return played, min(tasks, groups // max(1, len(played)))
    return sorted({played[round(at)] for at in np.linspace(len(played) - 1, 0, groups)}), 1


def _size(steps: pa.Table) -> int:
    return sum(pc.sum(pc.binary_length(steps[name])).as_py() for name in TEXTS) + STEP_OVERHEAD * len(steps)


def _group(number: int, rows: list[Json]) -> Json:
    episodes = []
    for _, found in groupby(rows, key=lambda row: row["member"]):
        *_, last = steps = [*found]
        shown = [
            [*(row[key] for key in TEXTS), _short(row["distance"]), _short(row["credit"]), row["note"]] for row in steps
        ]
        episodes.append(
            {"ending": last["ending"], "score": last["score"], "end": last["next_observation"], "steps": shown}
        )
    return {"round": number, "task": rows[0]["task"], "type": rows[0]["task_type"], "episodes": episodes}


def _short(number: float) -> float | None:
    return None if math.isnan(number) else float(f"{number:.3g}")
