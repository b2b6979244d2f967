"""The choice of the groups that fit in a page."""

from collections.abc import Iterator, Sequence

from t2spo_ray.monitoring.report.encoding import Json, to_json
from t2spo_ray.monitoring.report.groups import describe_group
from t2spo_ray.monitoring.report.stored import TEXTS, StoredGroup, StoredRound, StoredRun

MIN_TEXT = 100
MAX_TEXT = 6000
"""The bounds on the characters that a sample keeps of a text."""
STEP_OVERHEAD = 100
"""About how many characters a step takes besides its texts."""

Rounds = Iterator[tuple[StoredRound, list[Json]]]
"""Rounds, each with the data of those of its groups that the page has, which may be none."""


def whole_rounds(run: StoredRun, numbers: Sequence[int]) -> Rounds:
    """Those of these rounds that the run has played, with every group and no text shortened."""
    for round in map(run.round, sorted({*numbers} & {*run.played})):
        yield round, [describe_group(group, round, None) for group in round.groups()]


def sampled_rounds(run: StoredRun, budget: int) -> Rounds:
    """A sample of about `budget` characters: the first groups of every round, or one each of as many rounds as fit.

    Tasks come in a random order, so the first groups are a fair sample, and runs of one seed have the same.
    """
    left = budget
    order = spread(run.played)
    for done, round in enumerate(map(run.round, order)):
        groups: list[Json] = []
        share = left // (len(order) - done)
        used = len(to_json({"tasks": round.tasks()}))
        for group in round.groups() if left > 0 else ():
            described, size = _within(budget, group, round)
            if used + size > (share if groups else left) and (groups or done):  # a run always has one group
                break
            groups.append(described)
            used += size
        left = left - used if groups else 0
        yield round, groups


def spread(rounds: Sequence[int]) -> list[int]:
    """The rounds in an order of which any start covers the run: the last, the first, and then the gaps' middles."""
    places = [len(rounds) - 1, 0][: len(rounds)]
    gaps = [(0, len(rounds) - 1)]
    for low, high in gaps:
        if high - low > 1:
            middle = (low + high) // 2
            places.append(middle)
            gaps += [(middle, high), (low, middle)]
    return [rounds[place] for place in places]


def _within(budget: int, group: StoredGroup, round: StoredRound) -> tuple[Json, int]:
    """A group's data and its size. If the group alone is over the budget, its texts are shortened further."""
    described = describe_group(group, round, MAX_TEXT)
    size = len(to_json(described))
    if size <= budget:
        return described, size
    limit = (budget // len(group.steps) - STEP_OVERHEAD) // len(TEXTS)
    described = describe_group(group, round, min(max(limit, MIN_TEXT), MAX_TEXT))
    return described, len(to_json(described))
