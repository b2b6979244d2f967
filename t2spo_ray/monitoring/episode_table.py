"""A few whole episodes of a round, as rows of a table for people to read."""

from collections.abc import Iterator
from itertools import islice, zip_longest

import numpy as np

from t2spo_ray.monitoring.report.advantages import split_advantages
from t2spo_ray.monitoring.report.encoding import rounded
from t2spo_ray.monitoring.report.expectations import sentences
from t2spo_ray.monitoring.report.stored import StoredGroup, StoredRound
from t2spo_ray.types import NOTES

COLUMNS = ["task", "member", "ending", "step", "observation", "reply", "action", "why", "distance", "credit", "note"]

Rows = list[list[object]]


def sample_rows(round: StoredRound, count: int) -> Rows:
    """The steps of `count` episodes, as rows under `COLUMNS`. Groups that have successes and failures come first."""
    group = round.steps["group"].to_numpy()
    won = round.steps["ending"].to_numpy() == "success"
    mixed = {*group[won]} & {*group[~won]}
    order = sorted(np.unique(group).tolist(), key=lambda number: number not in mixed)
    episodes = (rows for number in order for rows in _episodes(round.group(number), round))
    return [row for rows in islice(episodes, count) for row in rows]


def _episodes(group: StoredGroup, round: StoredRound) -> Iterator[Rows]:
    """The rows of each episode, with successes and other endings in turn."""
    algorithm = round.config.algorithm
    estimates = group.estimates
    explained = zip(
        sentences(group, split_advantages(group, algorithm), algorithm),
        rounded(estimates.distance),
        estimates.credit.tolist(),
        (NOTES.get(note, "") for note in estimates.note),
        strict=True,
    )
    by_success: dict[bool, list[Rows]] = {True: [], False: []}
    for episode in group.episodes:
        which = [episode.assignment.task, episode.assignment.member, episode.ending]
        by_success[episode.success].append(
            [
                [*which, at, step.observation, step.text, step.action, *next(explained)]
                for at, step in enumerate(episode.steps)
            ]
        )
    return (rows for pair in zip_longest(*by_success.values()) for rows in pair if rows)
