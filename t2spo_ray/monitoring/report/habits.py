"""A run's worst habits: the kinds of action after which less was expected, counted over its rounds."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from t2spo_ray.monitoring.report.encoding import Json, rounded, shortened
from t2spo_ray.monitoring.report.expectations import Expectations
from t2spo_ray.monitoring.report.stored import StoredRound
from t2spo_ray.monitoring.report.turns import calls_in

SHOWN = 8
EXAMPLES = 3
EXCERPT_CHARS = 200
NOTICEABLE = 0.05
"""A change counts if it is more than this share of the deviation of the round's expectations."""


@dataclass
class _Habit:
    tries: Counter[int] = field(default_factory=Counter)
    losses: Counter[int] = field(default_factory=Counter)
    """Both are by round."""
    gains: int = 0
    change: float = 0.0
    worst: list[Json] = field(default_factory=list)

    @property
    def excess(self) -> int:
        """How many more times it lost than it gained, so that an action is not blamed for being frequent."""
        return self.losses.total() - self.gains


class Habits:
    """The counts for each kind of action, in all tasks and in those of each type."""

    def __init__(self) -> None:
        self._found: dict[str, dict[str, _Habit]] = defaultdict(lambda: defaultdict(_Habit))
        self._measure = "reward"

    def count(self, round: StoredRound) -> None:
        """Add a round's steps, as far as they have expectations."""
        expected = Expectations.of(round.steps)
        known = np.flatnonzero(np.isfinite(expected.gain))
        if not len(known):
            return
        self._measure = expected.measure
        least = NOTICEABLE * np.nanstd(expected.before) + 1e-9
        columns = ["task_type", "action", "reply", "observation", "group", "member", "step"]
        rows = round.steps.select(columns).take(known).to_pylist()
        for row, gain in zip(rows, expected.gain[known].tolist(), strict=True):
            kind = kind_of(row["action"], row.pop("reply"))
            for task_type in {"", row["task_type"]}:
                habit = self._found[task_type][kind]
                habit.tries[round.number] += 1
                habit.change += gain
                habit.gains += gain > least
                if gain < -least:
                    habit.losses[round.number] += 1
                    example = row | {"round": round.number, "change": gain}
                    habit.worst = sorted([*habit.worst, example], key=lambda each: each["change"])[:EXAMPLES]

    def describe(self) -> Json:
        """The page's data: by task type, where an empty one is all, the habits that most often lose."""
        by_type = {}
        for task_type, habits in sorted(self._found.items()):
            worst = sorted(habits.items(), key=lambda item: (-item[1].excess, item[1].change))[:SHOWN]
            by_type[task_type] = [_describe(kind, habit) for kind, habit in worst if habit.excess > 0]
        return {"measure": self._measure, "byType": [*by_type.items()]}


def kind_of(action: str, reply: str) -> str:
    """What an action has in common with others: the tools that it calls, or its words without their numbers."""
    tools = [f"{call.partition('(')[0]}(…)" for call in calls_in(action, reply)]
    return "; ".join(tools) or " ".join(re.sub(r"\d+", "#", action[:EXCERPT_CHARS]).split())


def _describe(kind: str, habit: _Habit) -> Json:
    rounds = sorted(habit.tries)
    return {
        "kind": kind,
        "rounds": rounds,
        "tries": [habit.tries[round] for round in rounds],
        "losses": [habit.losses[round] for round in rounds],
        "change": rounded([habit.change / habit.tries.total()])[0],
        "examples": [
            each | {name: shortened(each[name], EXCERPT_CHARS) for name in ("action", "observation")}
            for each in habit.worst
        ],
    }
