"""A run's worst habits: the choices after which episodes scored less than others from the same state.

Only scores are compared, so the list means the same for every algorithm.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from t2spo_ray.monitoring.report.encoding import Json, rounded, shortened

SHOWN = 8
EXAMPLES = 3
KIND_CHARS = 80
EXCERPT_CHARS = 300
MIN_TRIES = 5
FALSE_ALARMS = 0.05
"""About the chance that luck alone puts any habit on a list."""
ROUNDING = 1e-9
MALFORMED = "(a malformed reply)"
INADMISSIBLE = "(an inadmissible action)"
COLUMNS = ["task_type", "round", "group", "member", "score", "step", "key", "observation", "action"]
COLUMNS += ["images", "malformed", "admissible"]


class _Choice(NamedTuple):
    kind: str
    taken: bool = True
    """If not, it was passed up where another episode took it."""
    observation: str | None = None
    """What it followed. None is any observation."""


@dataclass
class _Habit:
    tries: int = 0
    score: float = 0.0
    cost: float = 0.0
    """The sum over its tries of `mean(scores of all episodes from that state) - score`."""
    variance: float = 0.0
    """That of `cost`, if actions made no difference."""
    examples: list[Json] = field(default_factory=list)

    def add(self, steps: list[Json], others: list[Json], *, is_shown: bool) -> None:
        """Count the steps that had the habit in one state, against the others from that state."""
        scores = [step["score"] for step in steps]
        every = scores + [step["score"] for step in others]
        baseline = fmean(every)
        self.tries += len(steps)
        self.score += sum(scores)
        self.cost += len(steps) * baseline - sum(scores)
        self.variance += float(np.var(every, ddof=1)) * len(steps) * len(others) / len(every)
        worst = min(steps, key=lambda step: step["score"])
        if is_shown and worst["score"] < baseline:
            where = {name: worst[name] for name in ("round", "group", "member", "step", "score")}
            self.examples.append(where | {"baseline": baseline})


class Habits:
    """The cost of each choice, in all tasks and in those of each type."""

    def __init__(self) -> None:
        self._found: dict[str, dict[_Choice, _Habit]] = defaultdict(lambda: defaultdict(_Habit))

    def count(self, steps: pa.Table, shown: Collection[int]) -> None:
        """Add a training round. Examples come only from the groups that are `shown`, so that each can be opened."""
        for visits in _first_visits(steps):
            kinds = [*map(kind_of, visits)]
            is_shown = visits[0]["group"] in shown
            for kind in dict.fromkeys(kinds) if len({*kinds}) > 1 else ():
                took = [step for step, own in zip(visits, kinds, strict=True) if own == kind]
                others = [step for step, own in zip(visits, kinds, strict=True) if own != kind]
                for habits in (self._found[task_type] for task_type in {"", visits[0]["task_type"]}):
                    habits[_Choice(kind)].add(took, others, is_shown=is_shown)
                    if kind in (MALFORMED, INADMISSIBLE):
                        continue
                    habits[_Choice(kind, taken=False)].add(others, took, is_shown=is_shown)
                    if len(seen := {step["observation"] for step in took}) == 1:
                        habits[_Choice(kind, observation=seen.pop())].add(took, others, is_shown=is_shown)

    def describe(self) -> list[tuple[str, list[Json]]]:
        """The worst habits by task type, where an empty one is all."""
        return [(task_type, _worst(habits)) for task_type, habits in sorted(self._found.items())]


def kind_of(step: Json) -> str:
    """What an action has in common with others: the tool that it calls, or its words without numbers and ids."""
    if step["malformed"] or not step["admissible"]:
        return MALFORMED if step["malformed"] else INADMISSIBLE
    words = re.sub(r"^([^\s(]+)\(.*", r"\1(…)", " ".join(step["action"].split())[:KIND_CHARS])
    general = re.sub(r"\w*\d\w*", "#", words)
    return general if re.search(r"\w", general) else words


def _first_visits(steps: pa.Table) -> list[list[Json]]:
    """For each state that several episodes reached, the first step of each from there. Loops would count many times."""
    histories: dict[Hashable, int] = {}
    visits: dict[Hashable, dict[int, Json]] = defaultdict(dict)
    before = None
    for row in steps.select(COLUMNS).to_pylist():
        row["observation"] += "".join(f" [image {key[:8]}]" for key in row["images"] or ())
        history = histories.setdefault((before if row["step"] else None, row["observation"]), len(histories))
        visits[row["group"], row["key"] or history].setdefault(row["member"], row)
        before = history, row["action"]
    return [[*members.values()] for members in visits.values() if len(members) > 1]


def _worst(habits: dict[_Choice, _Habit]) -> list[Json]:
    """The costliest habits, of those that luck does not explain by a Cochran-Mantel-Haenszel test."""
    tested = {choice: habit for choice, habit in habits.items() if habit.tries >= MIN_TRIES and habit.variance}
    bound = NormalDist().inv_cdf(1 - FALSE_ALARMS / max(len(tested), 1))
    listed: dict[_Choice, _Habit] = {}
    for choice in sorted(tested, key=lambda choice: (-round(tested[choice].cost, 9), choice.observation is None)):
        habit = tested[choice]
        # An action is listed in general or after certain observations, whichever costs more, and never both ways.
        alike = [other for other in listed if other[:2] == choice[:2]]
        is_covered = any(None in (choice.observation, other.observation) for other in alike)
        if habit.cost > bound * habit.variance**0.5 + ROUNDING and not is_covered:
            listed[choice] = habit
    return [
        {
            "kind": choice.kind,
            "taken": choice.taken,
            "observation": choice.observation and shortened(choice.observation, EXCERPT_CHARS),
            "tries": habit.tries,
            "cost": rounded(habit.cost),
            "score": rounded(habit.score / habit.tries),
            "baseline": rounded((habit.score + habit.cost) / habit.tries),
            "examples": sorted(habit.examples, key=lambda each: each["score"] - each["baseline"])[:EXAMPLES],
        }
        for choice, habit in [*listed.items()][:SHOWN]
    ]
