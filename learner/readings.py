"""Readings: what models compute for a round's episodes before the update. An algorithm asks for them by name."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from learner.activations import blocks
from learner.batching import Row
from learner.hidden import HiddenStates
from learner.ranks import reshard_now
from learner.teacher import load_teacher
from t2spo_ray.config import names_a_function
from t2spo_ray.errors import ConfigError
from t2spo_ray.modeling.packing import enable_packing
from t2spo_ray.packages import load_attribute
from t2spo_ray.types import Episode, Floats, steps_of

if TYPE_CHECKING:
    from learner.update import Learner


@dataclass(frozen=True)
class ReadPass:
    """One round's episodes as the readings get them, with the work that several of them share."""

    learner: "Learner"
    episodes: list[Episode]

    @cached_property
    def rows(self) -> list[Row]:
        """Each step's prompt and reply."""
        return Row.of_steps(steps_of(self.episodes))

    @cached_property
    def reference(self) -> tuple[list[np.ndarray], Floats | None]:
        """The starting policy's log-probabilities and hidden states, each if it is asked for, from one pass."""
        policy = self.learner.policy
        asked = self.learner.needs.readings
        rows = self.rows if "reference" in asked else [Row.of_prompt(row.prompt) for row in self.rows]
        hidden = HiddenStates(policy, rows) if "hidden" in asked else None
        logprobs = []
        with policy.reference() as model:
            if "reference" in asked:
                logprobs = on_host(self.learner.logprobs(rows, model=model, hidden=hidden))
            elif hidden:
                hidden.read(model)
        return logprobs, self.learner.ranks.sum(hidden.means).cpu().numpy() if hidden else None


class Reading(ABC):
    """One kind of reading. Every rank of the learner makes one object, and calls it with the same episodes."""

    def __init__(self, learner: "Learner") -> None:
        self.learner = learner

    @abstractmethod
    def read(self, batch: ReadPass) -> Any:
        """An array with an entry for each step, or a list with an array by reply token for each step."""


class ReferenceLogprobs(Reading):
    """The log-probabilities of each reply's tokens under the starting policy."""

    def read(self, batch: ReadPass) -> list[np.ndarray]:
        return batch.reference[0]


class ReferenceHiddenStates(Reading):
    """For each step, a vector of the starting policy's hidden states."""

    def __init__(self, learner: "Learner") -> None:
        super().__init__(learner)
        if not blocks(learner.policy.model):
            raise ConfigError("model.name has no blocks whose hidden states we can read. Set estimator.features=words")

    def read(self, batch: ReadPass) -> Floats | None:
        return batch.reference[1]


class CriticValues(Reading):
    """The critic's value of each step's state, and then of the state after each truncated episode."""

    def read(self, batch: ReadPass) -> Floats:
        assert self.learner.critic
        cut_offs = [episode.cut_off.prompt for episode in batch.episodes if episode.cut_off]
        return self.learner.critic.values([row.prompt for row in batch.rows] + cut_offs)


class PolicyLogprobs(Reading):
    """The log-probabilities of each reply's tokens under the present policy. Only off-policy steps need a pass."""

    def read(self, batch: ReadPass) -> list[np.ndarray]:
        steps = steps_of(batch.episodes)
        found = [step.reply.logprobs for step in steps]
        if stale := [index for index, step in enumerate(steps) if step.version < self.learner.version]:
            present = on_host(self.learner.logprobs(batch.rows, stale))
            for index in stale:
                found[index] = present[index]
        return found


class TeacherLogprobs(Reading):
    """The log-probabilities of each reply's tokens under `teacher.name`.

    They are after the policy's temperature and token masks, so a policy that equals its teacher has no gap to it.
    """

    def __init__(self, learner: "Learner") -> None:
        super().__init__(learner)
        model, tower = load_teacher(learner.folder, learner.config, str(learner.ranks.device))
        packed = learner.config.model.packing and enable_packing(model)
        self._forward = replace(learner.policy.forward, packed=packed, tower=tower)
        self.model = learner.ranks.shard(model, self._forward.dtype)

    def read(self, batch: ReadPass) -> list[np.ndarray]:
        found = self.learner.logprobs(batch.rows, model=self.model, forward=self._forward)
        reshard_now(self.model)
        if self._forward.tower:
            self._forward.tower.trim()
        return on_host(found)


READINGS: dict[str, type[Reading]] = {
    "reference": ReferenceLogprobs,
    "hidden": ReferenceHiddenStates,
    "critic": CriticValues,
    "policy": PolicyLogprobs,
    "teacher": TeacherLogprobs,
}


def on_host(by_row: list[torch.Tensor]) -> list[np.ndarray]:
    """The tensors as arrays, from one copy. Each copy from a GPU waits for all its queued work."""
    ends = np.cumsum([*map(len, by_row)])
    return np.split(torch.cat(by_row).cpu().numpy(), ends[:-1]) if by_row else []


def reading_type(name: str) -> type[Reading]:
    """The class behind a name in `Needs.readings`: a built-in one, or a user's as `FILE.py:CLASS`."""
    found = load_attribute("Needs.readings", name) if names_a_function(name) else READINGS.get(name)
    if not (isinstance(found, type) and issubclass(found, Reading)):
        raise ConfigError(
            f"Needs.readings: {name!r} is none of {', '.join(READINGS)}, "
            "and no FILE.py:CLASS that derives from learner.readings.Reading"
        )
    return found
