"""Which episodes a round plays, and their seeds."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial

import numpy as np

from t2spo_ray.config import Config
from t2spo_ray.types import Assignment, Episode

MAX_STREAK = 3
"""With `rollout.task_choice=unsolved`, a solved task is still drawn with probability `2 ** -MAX_STREAK`."""


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on its parts alone, in any process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


@dataclass
class SamplerState:
    """What a checkpoint keeps of a `Sampler`. Environments go by their names in a mix."""

    drawn: dict[str, int] = field(default_factory=dict)
    """How many groups each environment has had."""
    skipped: dict[str, int] = field(default_factory=dict)
    """How many tasks of each environment's stream were passed over."""
    streaks: dict[str, int] = field(default_factory=dict)
    """For how many of its latest groups a task was solved in every episode."""
    in_flight: list[list[str]] = field(default_factory=list)
    """The tasks of the rounds that have been drawn and not yet trained on, in order."""


class Sampler:
    """Chooses the tasks of each round: environments by their weights, and each one's tasks in a seeded order.

    `round` is the last that was trained on. Without a `state`, the rounds up to it skipped no task of one environment.
    """

    def __init__(
        self, tasks: Mapping[str, Sequence[str]], config: Config, round: int = 0, state: SamplerState | None = None
    ) -> None:
        self._tasks = tasks
        self._config = config
        self._weights = {name: member.weight for name, member in config.env.members().items()}
        self._trained = round
        self.state = state or SamplerState({"": round * config.rollout.tasks})

    def assignments(self, round: int) -> list[Assignment]:
        """A group on each task of a round that is yet to be trained on. Rounds count from 1."""
        while len(self.state.in_flight) < round - self._trained:
            self.state.in_flight.append([self.draw() for _ in range(self._config.rollout.tasks)])
        return self._groups(round, dict(enumerate(self.state.in_flight[round - self._trained - 1])))

    def refill(self, groups: Sequence[int], solved: Sequence[int], attempt: int) -> list[Assignment]:
        """New tasks in place of these groups of the oldest round in flight. `solved` is as for `observe`."""
        tasks = self.state.in_flight[0]
        for group in groups:
            self._note(tasks[group], is_solved=group in solved)
            tasks[group] = self.draw()
        return self._groups(self._trained + 1, {group: tasks[group] for group in groups}, attempt)

    def observe(self, solved: Sequence[int]) -> None:
        """End the oldest round in flight, given the groups in which every episode was a success."""
        for group, task in enumerate(self.state.in_flight.pop(0)):
            self._note(task, is_solved=group in solved)
        self._trained += 1

    def draw(self) -> str:
        """The next task of the environment that is furthest behind its share."""
        state = self.state
        seed = self._config.run.seed
        name = min(self._weights, key=lambda name: (state.drawn.get(name, 0) + 0.5) / self._weights[name])
        while True:
            position = state.drawn.get(name, 0) + state.skipped.get(name, 0)
            (task,) = task_stream(self._tasks[name], seed, position, 1)
            if derive_seed(seed, "skip", name, position) % 2 ** state.streaks.get(task, 0) == 0:
                state.drawn[name] = state.drawn.get(name, 0) + 1
                return task
            state.skipped[name] = state.skipped.get(name, 0) + 1

    def _groups(self, round: int, tasks: Mapping[int, str], *attempt: int) -> list[Assignment]:
        rollout = self._config.rollout
        seed = partial(derive_seed, self._config.run.seed, round, *attempt)
        return [
            Assignment(task, round, group, member, seed(group, task, member), rollout.temperature)
            for group, task in tasks.items()
            for member in range(rollout.group_size)
        ]

    def _note(self, task: str, *, is_solved: bool) -> None:
        streak = self.state.streaks.pop(task, 0)
        if is_solved and self._config.rollout.task_choice == "unsolved":
            self.state.streaks[task] = min(streak + 1, MAX_STREAK)


@dataclass
class Lookahead:
    """Chooses how many rounds the async rollout runs ahead of the learner, up to `rollout.staleness`.

    Off-policy steps teach less. So it runs further ahead only while the learner waits, and less while workers are idle.
    """

    staleness: int
    _learner_waited: bool = False

    def next(self, played: Sequence[bool]) -> int:
        """The lead over the round now due, given whether each started round is played, oldest first."""
        lead = len(played)
        learner_waits = not (played and played[0])
        if learner_waits:
            lead += 1
        elif all(played) and lead > 1 and not self._learner_waited:  # right after a wait, idle workers mean little
            lead -= 1
        self._learner_waited = learner_waits
        return min(lead, self.staleness)


def solved_groups(episodes: Sequence[Episode]) -> list[int]:
    """The groups in which every episode was a success."""
    unsolved = {episode.assignment.group for episode in episodes if not episode.success}
    return sorted({episode.assignment.group for episode in episodes} - unsolved)


def task_stream(tasks: Sequence[str], seed: int, start: int, count: int) -> list[str]:
    """A slice of an endless stream that goes through all tasks, in a new order each time."""
    size = len(tasks)
    return [tasks[_order(size, seed, position // size)[position % size]] for position in range(start, start + count)]


@lru_cache(16)
def _order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, "tasks", epoch)).permutation(size)


def evaluation_round(tasks: Sequence[str], round: int, config: Config) -> list[Assignment]:
    """An evaluation's assignments: `eval.samples` on every held-out task, by sorted id.

    Their seeds leave out the round, so that the same weights give the same episodes wherever they are evaluated.
    """
    seed = config.run.seed
    settings = config.eval
    return [
        Assignment(task, round, group, member, derive_seed(seed, "eval", member, task), settings.temperature, True)
        for group, task in enumerate(sorted(tasks))
        for member in range(settings.samples)
    ]
