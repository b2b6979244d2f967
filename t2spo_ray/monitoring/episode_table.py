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
    """The steps of `count` episodes, as rows under `COLUMNS`.

    Successes and other endings alternate, starting in the groups that have both.
    """
    group = round.steps["group"].to_numpy()
    won = round.steps["ending"].to_numpy() == "success"
    mixed = {*group[won].tolist()} & {*group[~won].tolist()}

    def episodes(success: bool) -> Iterator[Rows]:
        for number in sorted(np.unique(group[won == success]).tolist(), key=lambda number: number not in mixed):
            yield from _episodes(round.group(number), round, success)

    in_turn = (rows for pair in zip_longest(episodes(True), episodes(False)) for rows in pair if rows)
    return [row for rows in islice(in_turn, count) for row in rows]


def _episodes(group: StoredGroup, round: StoredRound, success: bool) -> Iterator[Rows]:
    """The rows of each of a group's successes, or of each of its other episodes."""
    algorithm = round.config.algorithm
    estimates = group.estimates
    explained = zip(
        sentences(group, split_advantages(group, algorithm), algorithm),
        rounded(estimates.distance),
        estimates.credit.tolist(),
        (NOTES.get(note, "") for note in estimates.note),
        strict=True,
    )
    for episode in group.episodes:
        which = [episode.assignment.task, episode.assignment.member, episode.ending]
        rows: Rows = [
            [*which, at, step.observation, step.text, step.action, *next(explained)]
            for at, step in enumerate(episode.steps)
        ]
        if episode.success == success:
            yield rows
