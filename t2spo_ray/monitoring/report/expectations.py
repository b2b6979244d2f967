"""What was expected before each step and after it, from the stored numbers, and the sentence that says so."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import numpy as np
import pyarrow as pa

from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.method.transitions import Transitions
from t2spo_ray.monitoring.report.advantages import Split, rule_of
from t2spo_ray.monitoring.report.encoding import in_words, quoted
from t2spo_ray.monitoring.report.stored import StoredGroup
from t2spo_ray.types import Floats, steps_of

WHO = {"graph": "The group's graph", "critic": "The critic", "own": "The algorithm"}
"""Whose values a rule works with, if they are not the estimator's."""
OTHERS_NAMED = 3


@dataclass(frozen=True)
class Expectations:
    """For each step, the reward still to come or the steps left to success. Where there was no prediction it is NaN."""

    measure: Literal["reward", "distance"]
    before: Floats
    after: Floats
    """A reward includes the step's own."""

    @classmethod
    def of(cls, steps: pa.Table) -> "Expectations":
        """Those of whole episodes' rows in an episode file."""
        values = steps["state_value"].to_numpy()
        if np.isfinite(values).any():
            return cls("reward", values, steps["action_value"].to_numpy())
        distance = steps["distance"].to_numpy()
        is_last = np.roll(steps["step"].to_numpy() == 0, -1)
        at_the_end = np.where((steps["ending"].to_numpy() == "success") & np.isfinite(distance), 0, np.nan)
        return cls("distance", distance, np.where(is_last, at_the_end, np.roll(distance, -1)))

    @property
    def gain(self) -> Floats:
        """By how much each step improved on what was expected."""
        return self.after - self.before if self.measure == "reward" else self.before - self.after


def sentences(group: StoredGroup, split: Split, config: AlgorithmConfig) -> list[str]:
    """For each step of a group: what was expected, what else was tried in its state, and what it is taught."""
    steps = steps_of(group.episodes)
    episodes = [episode for episode in group.episodes for _ in episode.steps]
    expected = Expectations.of(group.steps)
    gains = expected.gain
    rule = rule_of(config)
    own = split.step_part if rule != "outcome" else None
    states = Transitions.of(group.episodes).source.tolist()
    tried: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, (state, step) in enumerate(zip(states, steps, strict=True)):
        tried[state][step.action].append(index)
    mean_score = in_words(fmean(episode.score for episode in group.episodes))

    def expectation(index: int) -> str:
        action = quoted(steps[index].action)
        before = in_words(expected.before[index])
        after = in_words(expected.after[index])
        if np.isnan(expected.before[index]):
            score = in_words(episodes[index].score)
            return f"The episode that took {action} here scored {score}, against its group's mean of {mean_score}."
        if expected.measure == "reward":
            who = WHO.get(rule, "The estimator")
            return f"{who} gave a value of {before} before this step, and of {after} after {action}."
        if np.isnan(expected.after[index]):
            return f"The estimator expected {before} more steps to success, and the episode ended after {action}."
        return f"The estimator expected {before} more steps to success before this step, and {after} after {action}."

    def result(tries: list[int]) -> str:
        after = expected.after[tries].mean()
        if np.isnan(after) and not group.episodes[0].states_success:
            return f"scored {in_words(fmean(episodes[index].score for index in tries))}"
        if np.isnan(after):
            return f"{sum(episodes[index].success for index in tries)} of {len(tries)} succeeded"
        return in_words(after)

    def alternatives(index: int) -> str:
        others = [item for item in tried[states[index]].items() if item[0] != steps[index].action]
        named = [f"{quoted(action)} ({result(tries)})" for action, tries in others[:OTHERS_NAMED]]
        if len(others) > OTHERS_NAMED:
            named.append(f"and {len(others) - OTHERS_NAMED} more")
        return f"Also tried here: {', '.join(named)}." if others else "Nothing else was tried here."

    def lesson(index: int) -> str:
        if rule == "teacher":
            return "Only the teacher gives its tokens an advantage."
        if own is not None and own[index]:
            is_outweighed = rule == "value" and own[index] * gains[index] < 0
            why = ", as the steps after it outweigh that" if is_outweighed else ""
            return f"The step's own credit is {in_words(own[index], sign=True)}{why}."
        if own is not None:
            return "The step gets no credit of its own."
        if split.advantage is None:
            return ""
        return f"The step has an advantage of {in_words(split.advantage[index], sign=True)}."

    return [f"{expectation(index)} {alternatives(index)} {lesson(index)}".strip() for index in range(len(steps))]
