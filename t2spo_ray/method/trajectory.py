"""An episode as another trainer has it, and its conversion to ours."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from t2spo_ray.types import Assignment, Ending, Episode, StateView, text_step

DEEDS = 10
MAX_FEATURES = 1024


@dataclass(frozen=True)
class Trajectory:
    """One episode from any trainer, as text. `commands`, `deeds` and `keys` have an entry for each observation."""

    task: str
    """The task, in words."""
    observations: Sequence[str]
    """The one before each action, and the one after the last."""
    actions: Sequence[str]
    ending: Ending | Literal["done"]
    """`success`, `failure`, `truncated` by a step limit, or `done` for a task that has only rewards."""
    group: int | str | None = None
    """Trajectories of one group are compared with each other. Unset: those with the same `task`."""
    commands: Sequence[Sequence[str]] | None = None
    """The admissible commands."""
    deeds: Sequence[Sequence[str]] | None = None
    """The action history: the earlier actions that still matter. Unset: the last ten."""
    keys: Sequence[Hashable] | None = None
    """Equal for equal states. Unset: a state is its whole history."""
    rewards: Sequence[float] | None = None
    """The reward of each action. Unset: 1 for a success, at its last step."""
    states: Sequence[Sequence[str]] | None = None
    """Texts that describe the state before each action to the encoder, in place of `estimator.state_fields`."""
    features: ArrayLike | None = None
    """A vector for the state before each action, such as hidden states, from a model that does not change."""

    def __post_init__(self) -> None:
        steps = len(self.actions)
        if not steps or len(self.observations) != steps + 1 or isinstance(self.actions, str):
            raise ValueError(
                f"need a list of actions and one more observation, not {steps} and {len(self.observations)}"
            )
        if not _are_texts([self.task]) or not _are_texts(self.observations) or not _are_texts(self.actions):
            raise ValueError("task must be a string, and observations and actions lists of strings")
        if self.ending not in ("success", "failure", "truncated", "done"):
            raise ValueError(f"ending must be success, failure, truncated or done, not {self.ending!r}")
        if self.ending == "done" and self.rewards is None:
            raise ValueError("the ending `done` does not say how an episode went, so it needs rewards")
        if self.states is not None and (len(self.states) != steps or not all(map(_are_texts, self.states))):
            raise ValueError(f"states must have a list of texts for each of the {steps} actions")
        for name, lists in {"commands": self.commands, "deeds": self.deeds}.items():
            if lists is not None and (len(lists) != steps + 1 or not all(map(_are_texts, lists))):
                raise ValueError(f"{name} must have a list of texts for each of the {steps + 1} observations")
        if self.keys is not None and (
            len(self.keys) != steps + 1 or not all(isinstance(key, Hashable) for key in self.keys)
        ):
            raise ValueError(f"keys must have a hashable value for each of the {steps + 1} observations")
        if self.rewards is not None and (
            np.shape(self.rewards) != (steps,) or not np.isfinite(np.array(self.rewards, float)).all()
        ):
            raise ValueError(f"rewards must have a finite number for each of the {steps} actions")
        if self.features is not None:
            shape = np.shape(self.features)
            if len(shape) != 2 or shape[0] != steps or shape[1] > MAX_FEATURES or not np.isfinite(self.features).all():
                raise ValueError(f"features must have up to {MAX_FEATURES} finite numbers for each of {steps} actions")


def as_episodes(batch: Sequence[Trajectory], round: int, fields: Sequence[str], window: int) -> list[Episode]:
    """The trajectories as a round's episodes. `fields` are `estimator.state_fields`, and `window` is `env.window`."""
    groups: dict[Hashable, int] = {}
    keys: dict[Hashable, int] = {}
    states_success = all(each.ending != "done" for each in batch)

    def view(each: Trajectory, at: int) -> StateView:
        deeds = tuple(each.actions[max(0, at - DEEDS) : at] if each.deeds is None else each.deeds[at])
        turns = range(max(0, at - window), at) if "window" in fields else ()
        recent = (f"{each.observations[turn]}\n> {each.actions[turn]}" for turn in turns)
        texts = {
            "task": each.task,
            "deeds": ", ".join(deeds) or "nothing",
            "window": "\n".join(recent),
            "observation": each.observations[at],
        }
        # `states` has no entry for the final state, so the last one stands in for it.
        state = (
            [texts[field] for field in fields] if each.states is None else each.states[min(at, len(each.states) - 1)]
        )
        key = "" if each.keys is None else str(keys.setdefault(each.keys[at], len(keys)))
        return StateView(tuple(state), () if each.commands is None else tuple(each.commands[at]), deeds, key)

    episodes = []
    for member, each in enumerate(batch):
        count = len(each.actions)
        rewards = [0] * (count - 1) + [each.ending == "success"] if each.rewards is None else each.rewards
        steps = [
            text_step(each.observations[at], action=each.actions[at], reward=float(rewards[at]), **vars(view(each, at)))
            for at in range(count)
        ]
        group = groups.setdefault((each.task,) if each.group is None else each.group, len(groups))
        episodes.append(
            Episode(
                Assignment(each.task, round, group, member, 0, 1.0),
                steps,
                "failure" if each.ending == "done" else each.ending,
                each.observations[-1],
                sum(step.reward for step in steps),
                goal=each.task,
                final=view(each, count),
                states_success=states_success or each.ending in ("success", "failure"),
            )
        )
    return episodes


def _are_texts(values: Sequence[str]) -> bool:
    return not isinstance(values, str) and all(isinstance(value, str) for value in values)
