"""The vocabulary of a round.

An `Assignment` is played as an `Episode` of `Step`s. The learner takes `Readings` of a round's episodes, and the
estimator gives `Estimates` for them. An algorithm gets all that as a `Batch`, and returns `Advantages`. The learner
trains on the `ScoredBatch`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Tokens = NDArray[np.int32]
Mask = list[int] | bytes
"""The tokens that could be sampled at one position: a few by their ids, or a grammar's as compressed bits."""
Ending = Literal["success", "failure", "truncated"]
Metrics = dict[str, float]
Message = dict[str, Any]
"""A chat message, as chat templates take it. One that the policy sampled also has its token ids, under `ids`."""
ToolSchema = dict[str, Any]
"""A tool, as OpenAI's API and chat templates describe it."""

NOTES = {
    "no_prediction": "there was no prediction",
    "unchanged": "the observation did not change",
    "failure": "the episode failed here",
    "cut_off": "the step limit ended the episode here",
    "no_drop": "the distance did not change",
    "tied": "no other action from this state was seen to be better or worse",
    "gated": "the gate, the weight or the trust was 0",
    "clipped": "clipped",
}
"""Why a step's credit is 0, or that it was clipped: the stored key, and its words for a reader."""


@dataclass(frozen=True)
class Assignment:
    """An episode to play. Any worker plays it alike."""

    task: str
    round: int
    group: int
    """Episodes of one group share a task, and their outcomes are compared with each other."""
    member: int
    seed: int
    temperature: float
    held_out: bool = False


@dataclass(frozen=True)
class Reply:
    """What an engine sampled."""

    ids: Tokens
    logprobs: NDArray[np.float32]
    """Log-probabilities under the distribution that was sampled: after the temperature and the mask."""
    allowed: list[Mask] | None = None
    """With constrained decoding, the tokens that each position could take."""


NO_REPLY = Reply(np.zeros(0, np.int32), np.zeros(0, np.float32))
"""The reply of a step that no engine sampled, such as a recorded one."""


@dataclass(frozen=True)
class ToolCall:
    """A call of a tool, by its name."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        arguments = (f"{name}={value!r}" for name, value in sorted(self.arguments.items()))
        return f"{self.name}({', '.join(arguments)})"


@dataclass(frozen=True, eq=False)
class SharedPrompt:
    """A prompt as the first `kept` ids of an earlier one and those that it adds. A conversation takes linear space."""

    added: Tokens
    earlier: "SharedPrompt | None" = None
    kept: int = 0

    def ids(self) -> Tokens:
        """The whole prompt."""
        parts = [self.added]
        missing = self.kept
        link = self.earlier
        while link and missing:
            parts.append(link.added[: max(0, missing - link.kept)])
            missing = min(missing, link.kept)
            link = link.earlier
        return np.concatenate(parts[::-1]) if self.kept else self.added


class _PromptField:
    """A field that is kept as a `SharedPrompt`, and read as an array."""

    def __get__(self, step: "Step", _: type) -> Tokens:
        return step.shared_prompt.ids()

    def __set__(self, step: "Step", prompt: Tokens | SharedPrompt) -> None:
        vars(step)["prompt"] = prompt if isinstance(prompt, SharedPrompt) else SharedPrompt(prompt)


@dataclass(frozen=True)
class Step:
    """One turn of an episode: what the policy saw, what it sampled, and the action that this became."""

    observation: str
    """What the environment showed before the action, as it wrote it."""
    state: tuple[str, ...]
    """The texts that describe this pre-action state to the estimator."""
    prompt: Tokens
    """The token ids that the policy read. They are kept as a `SharedPrompt`, which may also be given here."""
    reply: Reply
    text: str
    """The reply, decoded for reading. Training uses `reply.ids`."""
    action: str
    malformed: bool
    admissible: bool
    version: int
    """The weights that sampled the reply: the number of rounds that they were trained for."""
    actions: tuple[str, ...] = ()
    """The commands that were admissible."""
    deeds: tuple[str, ...] = ()
    """The earlier actions that still matter."""
    key: str = ""
    """The state's identity among the episodes of its task. Empty: it is its whole history."""
    reward: float = 0.0
    """What the environment gave for the action."""
    reply_cut: bool = False
    """A limit on its tokens ended the reply."""

    @property
    def shared_prompt(self) -> SharedPrompt:
        return vars(self)["prompt"]

    def after(self, earlier: Sequence["Step"]) -> "Step":
        """This step, keeping only what its prompt adds to the most similar prompt among some earlier steps."""
        if not earlier:
            return self
        prompt = self.prompt
        shared = [shared_length(step.prompt, prompt) for step in earlier]
        kept = max(shared)
        similar = earlier[shared.index(kept)]
        return self.with_prompt(SharedPrompt(prompt[kept:].copy(), similar.shared_prompt, kept))

    def with_prompt(self, prompt: SharedPrompt) -> "Step":
        return replace(self, prompt=prompt)  # type: ignore[arg-type]


Step.prompt = _PromptField()  # type: ignore[assignment]  # within the class, it would count as a default


@dataclass(frozen=True)
class StateView:
    """What is recorded of a state besides its observation. The fields are `Step`'s."""

    state: tuple[str, ...] = ()
    actions: tuple[str, ...] = ()
    deeds: tuple[str, ...] = ()
    key: str = ""


@dataclass(frozen=True)
class CutOff:
    """The state in which the step limit ended an episode."""

    state: tuple[str, ...]
    prompt: Tokens


@dataclass(frozen=True)
class Episode:
    """One play of a task, from its reset to its ending."""

    assignment: Assignment
    steps: list[Step]
    ending: Ending
    """`failure` is the environment's own ending; `truncated` is a step limit."""
    final_observation: str
    score: float = 0.0
    """The sum of the environment's rewards, such as WebShop's partial score."""
    task_type: str = ""
    cut_off: CutOff | None = None
    """The state after a truncated episode, if a critic needs it for a bootstrap value."""
    goal: str = ""
    """The task, in words."""
    final: StateView = StateView()
    """The state after a truncated episode, from which play could have gone on."""
    overflowed: bool = False
    """It was cut off because its next prompt would have been too long."""
    fault: str = ""
    """Why it could not be played. Such an episode has no steps, and never reaches an algorithm."""
    info: Metrics = field(default_factory=dict)
    """The last value of each number that the environment reported."""
    error: str = ""
    """The traceback, if the environment or the agent raised after a reply. Such an episode is a failure."""
    row: dict[str, Any] | None = None
    """For a judge: the task's row in `env.tasks`."""

    @property
    def success(self) -> bool:
        return self.ending == "success"


@dataclass(frozen=True)
class Prior:
    """The estimator's predicted value of the states before and after each step. After an episode's last it is 0."""

    before: Floats
    after: Floats
    trust: float
    """From 0 to 1: how far the estimator has predicted new episodes better than a constant."""
    spread: float = 1.0
    """The highest return so far less the lowest."""
    lowest: float = 0.0


@dataclass(frozen=True)
class Evidence:
    """A state in the estimator's history, as a report cites it."""

    task: str
    round: int
    observation: str
    """Its beginning, if it is long."""
    ending: str
    """How its episode ended."""
    label: float
    """What the estimator was told of it: its return, or its steps to success."""


@dataclass(frozen=True)
class Estimates:
    """The estimator's output: one entry for each step of a batch, in the order of its episodes and their steps."""

    distance: Floats
    """The predicted steps to success; NaN where there is no prediction."""
    mask: Flags
    """Whether the step can get credit: both its states have a prediction, and the observation changed."""
    credit: Floats
    """T2SPO's `c_t`."""
    note: NDArray[np.str_]
    """Why the credit is 0, or that it was clipped: a key of `NOTES`, or empty."""
    prior: Prior | None = None
    """For an algorithm that needs a prior, once the history is large enough."""
    evidence: list[list[Evidence]] | None = None
    """For each step, the states of the history that are most like its own."""

    @classmethod
    def none(cls, episodes: list[Episode]) -> "Estimates":
        """The estimates for a batch with no prediction: NaN distances, and no credit."""
        steps = sum(episode_lengths(episodes))
        return cls(np.full(steps, np.nan), np.zeros(steps, bool), np.zeros(steps), np.full(steps, "no_prediction"))


@dataclass(frozen=True)
class Readings:
    """What the learner's models give for a round's episodes before the update. Each is None unless it was asked for."""

    reference: list[NDArray[np.float32]] | None = None
    """For each step, the log-probabilities of its reply under the starting policy."""
    values: Floats | None = None
    """The critic's value of each step's state."""
    bootstrap_values: Floats | None = None
    """The critic's value of the state after each truncated episode."""
    hidden: Floats | None = None
    """For each step, a vector of the starting policy's hidden states."""


@dataclass(frozen=True)
class Batch:
    """A round's training episodes, as an algorithm gets them. Arrays by step are in the order of `steps`."""

    episodes: list[Episode]
    estimates: Estimates
    """`Estimates.none`, unless the algorithm needs the estimator and that has enough history."""
    values: Floats | None = None
    """The critic's value of each step's state, if the algorithm needs a critic."""
    bootstrap_values: Floats | None = None
    """The critic's value of the state after each truncated episode."""

    @cached_property
    def steps(self) -> list[Step]:
        """The steps of all episodes, one episode after another."""
        return steps_of(self.episodes)


@dataclass(frozen=True)
class Advantages:
    """What an algorithm returns for a batch."""

    per_step: Floats
    """The advantage of each step, which applies to all its generated tokens."""
    metrics: Metrics = field(default_factory=dict)
    """Numbers to log, as `algorithm/NAME`."""
    value_targets: Floats | None = None
    """What the critic is trained towards at each step, if the algorithm needs a critic."""
    credit: Floats | None = None
    """The part of `per_step` that is the algorithm's own step credit. It is logged and stored in place of T2SPO's."""
    state_values: Floats | None = None
    """The return that the algorithm expected before each step. It is stored, and the report explains credit with it."""
    action_values: Floats | None = None
    """The return that it expected once the step's action was taken, the step's own reward included."""
    no_credit: str = "tied"
    """Why `credit` is 0 where it is: a key of `NOTES`."""


@dataclass(frozen=True)
class ScoredBatch:
    """A round's episodes with their advantages, and with what those were made from."""

    episodes: list[Episode]
    readings: Readings
    estimates: Estimates
    advantages: Advantages


def shared_length(one: Tokens, other: Tokens) -> int:
    """The length of the two sequences' common prefix."""
    length = min(len(one), len(other))
    differ = one[:length] != other[:length]
    return int(differ.argmax()) if differ.any() else length


def steps_of(episodes: list[Episode]) -> list[Step]:
    """The steps of all episodes, one episode after another."""
    return [step for episode in episodes for step in episode.steps]


def episode_lengths(episodes: list[Episode]) -> list[int]:
    """The number of steps in each episode."""
    return [len(episode.steps) for episode in episodes]


def last_steps(episodes: list[Episode]) -> NDArray[np.int64]:
    """The index of each episode's last step, among the steps of all."""
    return np.cumsum(episode_lengths(episodes), dtype=np.int64) - 1


def by_episode(values: Floats, episodes: list[Episode]) -> list[Floats]:
    """An array with an entry for each step, split into one array for each episode."""
    return np.split(values, last_steps(episodes) + 1)[:-1]
