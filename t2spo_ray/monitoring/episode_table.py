"""A few whole episodes of a batch, as rows of a table for people to read."""

import math

import numpy as np

from t2spo_ray.types import NOTES, Episode, Estimates

COLUMNS = ["task", "member", "ending", "step", "observation", "reply", "action", "distance", "credit", "note"]

Rows = list[list[object]]


def sample_rows(episodes: list[Episode], scores: Estimates, count: int) -> Rows:
    """The steps of `count` episodes, as rows under `COLUMNS`.

    Successes and other endings alternate, starting in the first group that has both.
    """
    won, lost = ([at for at, each in enumerate(episodes) if each.success == wanted] for wanted in (True, False))
    group = [episode.assignment.group for episode in episodes]
    mixed = {group[at] for at in won} & {group[at] for at in lost}
    turn = {
        at: number
        for kind in (won, lost)
        for number, at in enumerate(sorted(kind, key=lambda at: group[at] not in mixed))
    }
    starts = np.cumsum([0, *(len(episode.steps) for episode in episodes)])
    rows = []
    for at in sorted(turn, key=turn.__getitem__)[:count]:
        episode = episodes[at]
        for number, step in enumerate(episode.steps):
            distance, credit, note = (
                each[starts[at] + number].item() for each in (scores.distance, scores.credit, scores.note)
            )
            texts = [step.observation, step.text, step.action]
            scored = [None if math.isnan(distance) else distance, credit, NOTES.get(note, "")]
            rows.append([episode.assignment.task, episode.assignment.member, episode.ending, number, *texts, *scored])
    return rows
