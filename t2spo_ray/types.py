"""The vocabulary of a round.

An `Assignment` is played as an `Episode` of `Step`s. The learner computes the `Readings` that the algorithm `Needs`.
The algorithm gets both as a `Batch`, and returns `Advantages`. The learner trains on the `ScoredBatch`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from t2spo_ray.pictures import Picture
from t2spo_ray.prompt import Prompt, SharedPrompt
from t2spo_ray.prompt import Tokens as Tokens

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Mask = list[int] | bytes
"""The tokens that could be sampled at one position: a few by their ids, or a grammar's as compressed bits."""
Ending = Literal["success", "failure", "truncated"]
Metrics = dict[str, float]
Message = dict[str, Any]
"""A chat message, as chat templates take it. One that the policy sampled also has its token ids, under `ids`.

`content` is always its text. One that shows images also has `parts`: its texts and its `Picture`s, in their order.
"""
ToolSchema = dict[str, Any]
"""A tool, as OpenAI's API and chat templates describe it."""

Readings = dict[str, Any]
"""What the learner computed for a round's episodes, by name: an array by step, or a list of arrays by token."""


@dataclass(frozen=True)
class Assignment:
    """An episode to play. Its seed makes the result the same on any worker."""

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


class _PromptField:
    """A field that is kept as a `SharedPrompt`, and read as token ids."""

    def __get__(self, step: "Step", _: type) -> Tokens:
        return step.whole_prompt.ids

    def __set__(self, step: "Step", prompt: Tokens | Prompt | SharedPrompt) -> None:
        prompt = Prompt(prompt) if isinstance(prompt, np.ndarray) else prompt
        vars(step)["prompt"] = SharedPrompt(prompt) if isinstance(prompt, Prompt) else prompt


@dataclass(frozen=True)
class Step:
    """One turn of an episode: what the policy saw, what it sampled, and the action that this became."""

    observation: str
    """What the environment showed before the action, as it wrote it."""
    state: tuple[str, ...]
    """The texts that describe this pre-action state to the estimator."""
    prompt: Tokens
    """The token ids that the policy read. `whole_prompt` has their images too. Change a step with `changed`."""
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
    """The action history: the earlier actions that still matter."""
    key: str = ""
    """Equal for equal states of one task. If it is empty, two states are equal only if their histories are."""
    reward: float = 0.0
    """What the environment gave for the action."""
    reply_cut: bool = False
    """A limit on its tokens ended the reply."""
    rejected: bool = False
    """The environment did not run the action, or one of its calls. It is not stored."""
    images: tuple[Picture, ...] = ()
    """The pictures that came with `observation`."""

    @property
    def shared_prompt(self) -> SharedPrompt:
        return vars(self)["prompt"]

    @property
    def whole_prompt(self) -> Prompt:
        return self.shared_prompt.whole()

    def changed(self, **changes: Any) -> "Step":
        """A copy with other values in some fields. `dataclasses.replace` would keep only the prompt's ids."""
        changes.setdefault("prompt", self.shared_prompt)
        return replace(self, **changes)

    def after(self, earlier: Sequence["Step"]) -> "Step":
        """This step, keeping only what its prompt adds to the most similar prompt among some earlier steps."""
        if not earlier:
            return self
        prompt = self.whole_prompt
        shared = [prompt.shared_length(step.whole_prompt) for step in earlier]
        kept = max(shared)
        added = Prompt.joined(prompt[kept:])  # a copy, since a view would keep the whole array alive
        return self.changed(prompt=SharedPrompt(added, earlier[shared.index(kept)].shared_prompt, kept))


Step.prompt = _PromptField()  # type: ignore[assignment]  # within the class, it would count as a default
text_step = partial(Step, prompt=NO_REPLY.ids, reply=NO_REPLY, text="", malformed=False, admissible=True, version=0)
"""Makes a well-formed step that no engine of ours sampled, so that it has no tokens."""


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
    prompt: Prompt


@dataclass(frozen=True)
class Episode:
    """One play of a task, from its reset to its ending."""

    assignment: Assignment
    steps: list[Step]
    ending: Ending
    """`failure` is the environment's own ending with no success; `truncated` is a step limit."""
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
    states_success: bool = True
    """Whether its environment says what a success is. If not, the episode has only a score."""
    files: tuple[str, ...] = ()
    """Files that the user's code has read since the worker's last episode. They are not stored with it."""
    conversations: str = ""
    """What a model was asked and what it answered, as lines of `warmstart.data`. `t2spo demos` reads them."""
    final_images: tuple[Picture, ...] = ()
    """The pictures that came with `final_observation`."""

    @property
    def observations(self) -> list[tuple[str, tuple[Picture, ...]]]:
        """The text and the pictures before each step, and after the last. Two are equal only if both are."""
        return [*((step.observation, step.images) for step in self.steps), (self.final_observation, self.final_images)]

    @property
    def success(self) -> bool:
        return self.ending == "success"

    @property
    def shown_ending(self) -> str:
        """The ending as people read it: `done` in place of `failure`, if the task has no notion of success."""
        return "done" if self.ending == "failure" and not (self.states_success or self.error) else self.ending

    def with_rewards(self, rewards: Sequence[float]) -> "Episode":
        """A copy with these rewards for its steps, and their sum as its score."""
        steps = [step.changed(reward=reward) for step, reward in zip(self.steps, rewards, strict=True)]
        return replace(self, steps=steps, score=sum(rewards))

    def with_score(self, score: float) -> "Episode":
        """A copy with this score. Its last step's reward takes up the difference."""
        last = [step.changed(reward=step.reward + score - self.score) for step in self.steps[-1:]]
        return replace(self, steps=[*self.steps[:-1], *last], score=score)

    def with_success(self, success: bool | None) -> "Episode":
        """A copy that is a success, or is none. With None it stays as it is."""
        if success is None:
            return self
        ending: Ending = "success" if success else "failure" if self.success else self.ending
        return replace(self, ending=ending, cut_off=None if success else self.cut_off, states_success=True)

    def with_error(self, traceback: str) -> "Episode":
        """A copy that failed with an error, for which its last reply is blamed."""
        steps = [*self.steps[:-1], self.steps[-1].changed(malformed=True)]
        return replace(self, steps=steps, ending="failure", cut_off=None, error=traceback)


@dataclass(frozen=True)
class Prior:
    """The predicted values of the states before and after each step. After an episode's last step the value is 0."""

    before: Floats
    after: Floats
    trust: float
    """From 0 to 1: how far the estimator has predicted new episodes better than a constant."""


@dataclass(frozen=True)
class Estimates:
    """What a built-in estimator predicts for each step of a batch: T2SPO's distances and credit, or state values."""

    distance: Floats
    """The predicted steps to success; NaN where there is no prediction."""
    mask: Flags
    """Whether the step can get credit: both its states have a prediction, and the observation changed."""
    credit: Floats
    """T2SPO's `c_t`."""
    note: NDArray[np.str_]
    """Why the credit is 0, or that it was clipped; else empty."""
    prior: Prior | None = None
    """The predicted state values, once the history is large enough."""

    @classmethod
    def none(cls, episodes: list[Episode]) -> "Estimates":
        """The estimates for a batch with no prediction: NaN distances, and no credit."""
        steps = sum(episode_lengths(episodes))
        return cls(np.full(steps, np.nan), np.zeros(steps, bool), np.zeros(steps), np.full(steps, "no_prediction"))


@dataclass(frozen=True)
class Needs:
    """What the trainer must run for an algorithm."""

    estimator: bool = False
    """Gives the algorithm T2SPO's estimator, whose predictions are in `Batch.estimates`."""
    critic: bool = False
    """Trains a critic, whose values are in `Batch.values`, and makes the likelihood ratio one for each turn."""
    prior: bool = False
    """With `estimator`: it predicts state values in place of distances, in `Estimates.prior`."""
    readings: tuple[str, ...] = ()
    """The names to find in `Batch.readings`: those in `learner/readings.py`, or your own as `FILE.py:CLASS`."""


@dataclass(frozen=True)
class Batch:
    """A round's training episodes, as an algorithm gets them. Arrays by step are in the order of `steps`."""

    episodes: list[Episode]
    estimates: Estimates
    """The predictions of the algorithm's estimator, or else `Estimates.none`."""
    readings: Readings = field(default_factory=dict)

    @cached_property
    def steps(self) -> list[Step]:
        """The steps of all episodes, one episode after another."""
        return steps_of(self.episodes)

    @property
    def values(self) -> Floats:
        """The critic's value of each step's state, if the algorithm needs a critic."""
        return self.readings["critic"][: len(self.steps)]

    @property
    def bootstrap_values(self) -> Floats:
        """The critic's value of the state after each truncated episode."""
        return self.readings["critic"][len(self.steps) :]


@dataclass(frozen=True)
class Advantages:
    """What an algorithm returns for a batch: the advantages, what explains them, and metrics."""

    per_step: Floats
    """The advantage of each step, which applies to all its generated tokens."""
    metrics: Metrics = field(default_factory=dict)
    """Numbers to log, as `algorithm/NAME`."""
    value_targets: Floats | None = None
    """What the critic is trained towards at each step, if the algorithm needs a critic."""
    credit: Floats | None = None
    """The part of `per_step` that is step credit. It is logged and stored."""
    state_values: Floats | None = None
    """The return that the algorithm expected before each step. It is stored, and the report explains credit with it."""
    action_values: Floats | None = None
    """The return that it expected once the step's action was taken, the step's own reward included."""
    no_credit: str = "tied"
    """A word for why `credit` is 0 where it is. The share of such steps is logged as `credit/WORD`."""
    per_token: Sequence[ArrayLike] | None = None
    """For each step, an advantage for each token of its reply. It is added to the step's."""
    terms: dict[str, Floats] = field(default_factory=dict)
    """The parts that add up to `per_step`, by the names under which the report shows them."""
    gae: Floats | None = None
    """`gae_t = own_t + gae_decay_t * gae_{t+1}`. The report splits the term `gae` by step with it."""
    gae_decay: Floats | None = None


@dataclass(frozen=True)
class ScoredBatch:
    """What the learner trains on: a round's episodes, its readings of them, and their advantages."""

    episodes: list[Episode]
    readings: Readings
    advantages: Advantages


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
