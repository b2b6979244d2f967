"""A policy's scores on some tasks, each of which was played k times."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from t2spo_ray.studies.intervals import Estimate, over_seeds, proportion
from t2spo_ray.types import Episode


@dataclass(frozen=True)
class TaskScores:
    """Means over tasks. Episodes of one task are not independent, so the intervals count tasks."""

    tasks: int
    success: Estimate | None
    """avg@k. Its interval is Wilson's where no task had mixed outcomes, as with k = 1, and else Student's t."""
    pass_at_k: Estimate | None
    """The share of tasks with any success. Both are None for tasks that state no success."""
    score: Estimate
    faults: int
    """The episodes that could not be played, or ended in an error."""


def score_tasks(episodes: list[Episode]) -> TaskScores:
    """The scores of these episodes."""
    by_task = defaultdict(list)
    for episode in episodes:
        by_task[episode.assignment.task].append((episode.success, episode.score))
    success, score = np.array([np.mean(each, axis=0) for each in by_task.values()]).T
    solved = average = proportion(int(np.count_nonzero(success)), len(by_task))
    if (success % 1).any():
        average = over_seeds(success).clipped(0, 1)
    faults = sum(bool(episode.fault or episode.error) for episode in episodes)
    if not all(episode.states_success for episode in episodes):
        return TaskScores(len(by_task), None, None, over_seeds(score), faults)
    return TaskScores(len(by_task), average, solved, over_seeds(score), faults)
