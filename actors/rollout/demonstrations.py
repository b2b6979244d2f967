"""The data for the SFT warm start: a script's play of the training tasks, or the conversations in a file."""

import logging
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from actors.rollout.env_calls import guarded
from actors.rollout.episode import Decision, Situation
from actors.rollout.limits import require_choices, require_few_errors, require_few_faults
from actors.rollout.loop import play_in_turn
from actors.rollout.policies import scripted
from actors.rollout.splits import Splits
from envs import EnvSpec, Teacher
from envs.conversations import Conversation, prompt_key
from envs.mix import split_id
from envs.row_images import COLUMN, RowImages, with_images
from envs.rows import Row, read_rows
from t2spo_ray.config import Config
from t2spo_ray.errors import ConfigError
from t2spo_ray.runs.schedule import derive_seed, task_stream
from t2spo_ray.types import Assignment, Message, ToolSchema

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Demonstration:
    """One reply to learn, with the messages before it."""

    task: str
    messages: Sequence[Message]
    tools: Sequence[ToolSchema]
    reply: Message


def demonstrations(env_spec: EnvSpec, config: Config) -> list[Demonstration]:
    """The replies in `warmstart.data`, or else the script's in `warmstart.episodes` episodes of the training split."""
    if config.warmstart.data:
        return _without_held_out(read_demonstrations(config.warmstart.data), env_spec, config)
    seed = derive_seed(config.run.seed, "demonstrations")
    splits = Splits.of(env_spec, config)
    total = sum(member.config.weight for member in env_spec.members.values())
    found = []
    for name, member in env_spec.members.items():
        count = math.ceil(config.warmstart.episodes * member.config.weight / total)
        stream = [split_id(task, env_spec.members)[1] for task in task_stream(splits.by_env[name], seed, 0, count)]
        found += _played(member, config, stream, seed)
    return found


def read_demonstrations(source: str) -> list[Demonstration]:
    """Each of the assistant's messages in the conversations of a file or a dataset."""

    def replies(row: Row) -> list[tuple[list[Message], list[ToolSchema], Message]]:
        row = images.given(images.taken(row, Path(source).expanduser().parent))
        if isinstance(row.get("messages"), list):
            row["messages"] = with_images(row["messages"], row.get(COLUMN, ()))
        conversation = Conversation.model_validate(row)
        messages = conversation.for_template()
        given = conversation.messages
        places = [at for at, each in enumerate(given) if at and each.role == "assistant" and each.weight != 0]
        if not places:
            raise ValueError("`messages` has no reply of the assistant's to learn from, with a `weight` other than 0")
        if any(given[at].content is None and not given[at].tool_calls for at in places):
            raise ValueError("a reply of the assistant's has no `content`, `tool_calls` or `function_call`")
        return [(messages[:at], conversation.tool_schemas, messages[at]) for at in places]

    images = RowImages()
    rows = read_rows("warmstart.data", source, replies)
    return [Demonstration(f"row {number}", *reply) for number, row in enumerate(rows, 1) for reply in row]


def _without_held_out(examples: list[Demonstration], env_spec: EnvSpec, config: Config) -> list[Demonstration]:
    """The examples, less the conversations that begin with the prompt of a validation or test row."""
    files = [each.task_files for each in env_spec.members.values() if each.task_files]
    barred = {prompt for file in files for prompt in file.held_out_prompts()}

    def is_held_out(messages: Sequence[Message]) -> bool:
        return bool(barred) and any(
            hash(prompt_key(messages[skip:])) in barred for skip in (0, messages[0]["role"] == "system")
        )

    rows = {example.task for example in examples if is_held_out(example.messages)}
    kept = [example for example in examples if example.task not in rows]
    if not kept:
        raise ConfigError(f"every conversation in {config.warmstart.data} is on a held-out task. Use other ones")
    if rows:
        logger.warning("%d conversations in warmstart.data overlap with held-out tasks, and are left out", len(rows))
    return kept


def _played(env_spec: EnvSpec, config: Config, tasks: Sequence[str], seed: int) -> list[Demonstration]:
    assignments = [Assignment(task, 0, number, 0, seed, 1.0) for number, task in enumerate(tasks)]
    script = Demonstrator(env_spec, config, seed)
    played = require_few_faults(play_in_turn(script, env_spec, config, assignments, set_aside=True), config)
    require_few_errors(played, config)
    sound = [episode for episode in played if not episode.error]
    if len(sound) < len(played):
        logger.warning("%d demonstrations ended in an error, and are left out", len(played) - len(sound))
    return [example for episode in sound for example in script.examples[episode.assignment]]


class Demonstrator:
    """The script as a `Policy`, which notes its choice in each state. Its random steps are no SFT targets."""

    def __init__(self, env_spec: EnvSpec, config: Config, seed: int) -> None:
        self.examples: dict[Assignment, list[Demonstration]] = {}
        self._env_spec = env_spec
        self._config = config
        self._rng = random.Random(seed)
        self._rng_at_start = self._rng.getstate()
        self._teacher: Teacher | None = None

    async def __call__(self, situation: Situation) -> Decision:
        settings = self._config.warmstart
        if not situation.past:
            self._begin(situation)
        action = guarded(self._teacher, situation.past, situation.now) if self._teacher else self._at_random(situation)
        if self._rng.random() < settings.mistakes:
            action = self._at_random(situation)
        decision = scripted(action, situation.config)
        example = Demonstration(situation.assignment.task, situation.messages, situation.tools, decision.message)
        self.examples[situation.assignment].append(example)
        strays = self._rng.random() < settings.noise and situation.choices()
        return scripted(self._at_random(situation), situation.config) if strays else decision

    def _begin(self, situation: Situation) -> None:
        if situation.assignment in self.examples:  # a replay, after a fault that must change no demonstration
            self._rng.setstate(self._rng_at_start)
        self._rng_at_start = self._rng.getstate()
        self.examples[situation.assignment] = []
        if self._config.warmstart.mistakes < 1:
            self._teacher = self._env_spec.teacher(situation.env, situation.now, self._rng)

    def _at_random(self, situation: Situation) -> str:
        return self._rng.choice(require_choices(situation.choices(), situation.assignment.task, "warmstart.mistakes=0"))
