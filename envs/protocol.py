"""The contract between the trainer and an environment or an agent.

A class need not derive from these protocols. It must have the members of `Playable` or of `Agent`, and may have those
of any other protocol here. Any method may be `async def`. With `env.tasks`, a task is its row, as a `dict`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from t2spo_ray.types import Ending, Episode, Message, ToolCall

if TYPE_CHECKING:
    from envs.prompter import Prompter
    from envs.tools import Tool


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
    success: bool | None = None
    """With `done`: whether the task was solved. An environment that never says has no success rate."""
    truncated: bool = False
    """With `done`: it ended on a limit of the environment's own, which is a cut-off and no failure."""
    info: Mapping[str, float] = field(default_factory=dict)
    """Numbers to log. The episode's last value of each is averaged into `train/info_NAME` or `eval/info_NAME`."""
    messages: Sequence[Message] = ()
    """From `reset`: the chat that the policy goes on from, in place of a prompt made from `text`."""
    goal: str = ""
    """From `reset`: the task in words, which every prompt repeats. Unset: the whole first observation."""
    rejected: bool = False
    """The action could not be run. The step is malformed, and pays the highest cost of a step in its group."""
    images: Sequence[Any] = ()
    """Pictures that the policy sees before the text: PIL images, arrays, paths, or the bytes of files."""
    opponents_turn: bool = False
    """Self-play: this is what the opponent sees. The policy answers it too, and is not trained on that."""

    @property
    def ending(self) -> Ending:
        """The ending of an episode that stops at this observation."""
        return "success" if self.success else "failure" if self.done and not self.truncated else "truncated"


@dataclass(frozen=True)
class Endpoint:
    """Where an agent reaches the policy during one episode, with any client for OpenAI's chat API."""

    base_url: str
    api_key: str = field(repr=False)
    model: str


@dataclass(frozen=True)
class Outcome:
    """How an episode went. The fields are `Observation`'s."""

    reward: float
    success: bool | None = None
    info: Mapping[str, float] = field(default_factory=dict)


class Playable(Protocol):
    """An environment, which plays one episode at a time. Concurrent episodes each get an object of their own."""

    def reset(self, task: str) -> Observation:
        """Begin an episode of a task, and return its first observation."""

    def step(self, action: str) -> Observation:
        """Take an action, and return what follows."""


class Agent(Protocol):
    """An agent, which calls the policy itself."""

    def run(self, task: str, endpoint: Endpoint) -> float | Outcome:
        """Play an episode, and return how it went."""


class ListsTasks(Protocol):
    """Required, unless the tasks are the rows of `env.tasks`."""

    def tasks(self, split: str) -> Sequence[str]:
        """The ids of a split's tasks, always in one order."""


class HasTaskTypes(Protocol):
    def task_type(self, task: str) -> str:
        """The name under which the task's results are also logged."""


class Judge(Protocol):
    def score(self, episodes: list[Episode]) -> Sequence[float | Outcome]:
        """The reward of each episode of a finished group, in place of its own."""


class HasExpert(Protocol):
    def expert(self) -> str | ToolCall:
        """The best action now, as a demonstration for SFT."""


@runtime_checkable
class HasTools(Protocol):
    def tools(self) -> Sequence["Tool | Callable[..., Any]"]:
        """The tools of the episode that `reset` has just begun. It may be a list in place of a method."""


class EndsEpisodes(Protocol):
    def end_episode(self) -> None:
        """Take note that the episode has ended, or has been cut off."""


@runtime_checkable
class Closes(Protocol):
    def close(self) -> None:
        """Free what the object holds."""


@runtime_checkable
class MayBlock(Protocol):
    blocking: bool
    """Whether its methods wait on something, so that they must be called from a thread."""


@runtime_checkable
class HasPrompter(Protocol):
    prompter: type["Prompter"]
    """The class that words its prompts."""


class Env(Playable, ListsTasks, Closes, MayBlock, Protocol):
    """An environment as `EnvSpec.make` returns it. A user's class is wrapped in one."""


@dataclass(frozen=True)
class Turn:
    """An earlier step of an episode."""

    observation: str
    action: str
    actions: Sequence[str] = ()
    """The commands that were admissible."""


Teacher = Callable[[Sequence[Turn], Observation], str | ToolCall]
"""A script that plays one episode, for demonstrations. It is asked at every step, but not always obeyed."""
