"""What the trainer needs from an environment."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from t2spo_ray.types import Ending, Message, ToolCall


@dataclass(frozen=True)
class Observation:
    """What an environment shows after a reset or a step."""

    text: str
    """Exactly what the environment prints."""
    actions: list[str] = field(default_factory=list)
    """The admissible commands, in the environment's order. Empty if any text is a command."""
    reward: float = 0.0
    """An episode's score is the sum of these."""
    done: bool = False
    """The game itself ended. `env.max_steps` is the rollout's concern."""
    success: bool = False
    truncated: bool = False
    """With `done`: it ended on a limit of the environment's own, which is a cut-off and no failure."""
    info: Mapping[str, float] = field(default_factory=dict)
    """Numbers to log. The episode's last value of each is averaged into `train/info_NAME` or `eval/info_NAME`."""
    messages: Sequence[Message] = ()
    """From `reset`: the chat that the policy goes on from, in place of a prompt made from `text`."""

    @property
    def ending(self) -> Ending:
        """The ending of an episode that stops at this observation."""
        return "success" if self.success else "failure" if self.done and not self.truncated else "truncated"


class Env(Protocol):
    """An environment, which plays one episode at a time. Concurrent episodes each get an object of their own."""

    blocking: bool
    """Whether `reset` and `step` wait long enough to be called from a thread."""

    def tasks(self, split: str) -> Sequence[str]:
        """The ids of a split's tasks, always in one order."""

    def reset(self, task: str) -> Observation:
        """Begin an episode of a task, and return its first observation."""

    def step(self, action: str) -> Observation:
        """Take an action, and return what follows."""

    def close(self) -> None:
        """Free what the environment holds."""


@dataclass(frozen=True)
class Endpoint:
    """Where an agent reaches the policy during one episode, with any client for OpenAI's chat API."""

    base_url: str
    api_key: str = field(repr=False)
    model: str


@dataclass(frozen=True)
class Outcome:
    """How an agent's episode went. The fields are `Observation`'s."""

    reward: float
    success: bool
    info: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Turn:
    """An earlier step of an episode."""

    observation: str
    action: str
    actions: Sequence[str] = ()
    """The commands that were admissible."""


Teacher = Callable[[Sequence[Turn], Observation], str | ToolCall]
"""A script that plays one episode, for demonstrations. It is asked at every step, but not always obeyed."""
