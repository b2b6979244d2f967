"""The warm start: a script plays the training tasks, and the policy learns to imitate it."""

import logging
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from actors.rollout.env_calls import guarded
from actors.rollout.episode import Decision, Situation
from actors.rollout.limits import require_choices, require_few_errors, require_few_faults, require_prompt_fits
from actors.rollout.loop import play_in_turn
from actors.rollout.policies import scripted
from actors.rollout.splits import Splits
from envs import EnvSpec, Teacher
from learner.batching import Row
from learner.model import TrainableModel
from learner.ranks import Ranks
from learner.supervised import fine_tune
from learner.tiny import tiny_model, tiny_tokenizer
from t2spo_ray.config import TINY, Config
from t2spo_ray.config.loading import with_settings
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.hub import fetch_policy
from t2spo_ray.modeling.messages import MessageEncoder
from t2spo_ray.modeling.policy import load_policy
from t2spo_ray.runs.schedule import derive_seed, task_stream
from t2spo_ray.types import Assignment, Message, ToolCall, ToolSchema

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Demonstration:
    """One step of the script, as a prompt and the reply to learn."""

    task: str
    reply: str
    """Empty for a tool call, which the model's chat template words."""
    messages: Sequence[Message] = ()
    tools: Sequence[ToolSchema] = ()
    call: ToolCall | None = None

    @property
    def prompt(self) -> str:
        """The text of the last message."""
        return self.messages[-1]["content"]


class Demonstrator:
    """The script as a `Policy`, which notes its choice in each state. Its noise is played, and not taught."""

    def __init__(self, env_spec: EnvSpec, config: Config, seed: int) -> None:
        self.lessons: dict[Assignment, list[Demonstration]] = {}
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
        decision = scripted(action, self._config)
        call = action if isinstance(action, ToolCall) else None
        lesson = Demonstration(
            situation.assignment.task, decision.message["content"], situation.messages, situation.tools, call
        )
        self.lessons[situation.assignment].append(lesson)
        strays = self._rng.random() < settings.noise and situation.choices()
        return scripted(self._at_random(situation), self._config) if strays else decision

    def _begin(self, situation: Situation) -> None:
        if situation.assignment in self.lessons:  # a replay, after a fault that must change no demonstration
            self._rng.setstate(self._rng_at_start)
        self._rng_at_start = self._rng.getstate()
        self.lessons[situation.assignment] = []
        if self._config.warmstart.mistakes < 1:
            self._teacher = self._env_spec.teacher(situation.env, situation.now, self._rng)

    def _at_random(self, situation: Situation) -> str:
        return self._rng.choice(require_choices(situation.choices(), situation.assignment.task, "warmstart.mistakes=0"))


def demonstrations(env_spec: EnvSpec, config: Config) -> list[Demonstration]:
    """The script's choices in `warmstart.episodes` episodes of the training split."""
    seed = derive_seed(config.run.seed, "demonstrations")
    tasks = Splits.of(env_spec, config).train
    stream = task_stream(tasks, seed, 0, config.warmstart.episodes)
    assignments = [Assignment(task, 0, number, 0, seed, 1.0) for number, task in enumerate(stream)]
    script = Demonstrator(env_spec, config, seed)
    played = require_few_faults(play_in_turn(script, env_spec, config, assignments, set_aside=True), config)
    require_few_errors(played)
    sound = [episode for episode in played if not episode.error]
    if len(sound) < len(played):
        logger.warning("%d demonstrations ended in an error, and are left out", len(played) - len(sound))
    return [lesson for episode in sound for lesson in script.lessons[episode.assignment]]


def warm_start(
    env_spec: EnvSpec, config: Config, out: AbstractContextManager[Path], device: str = "cpu"
) -> Iterator[float]:
    """Yield the loss of each step, and then write the policy, as a Hugging Face model, where `out` says."""
    lessons = demonstrations(env_spec, config)
    torch.manual_seed(config.run.seed)
    if config.model.name == TINY:
        chat = _tiny_chat(lessons, config)
        model = tiny_model(chat.tokenizer, config.model.tiny).to(device)
        settings = with_settings(config, {"learner.lora.rank": 0})  # random weights need more than adapters
    else:
        folder = fetch_policy(config.model).folder
        chat = Chat.load(folder, config)
        model = load_policy(folder, device, trust=config.model.trust_remote_code)
        settings = config

    encoder = MessageEncoder(chat)
    rows = []
    for lesson in lessons:
        reply = chat.encode_reply(encoder.write_call(lesson.call) if lesson.call else lesson.reply)
        rows.append(Row(encoder.encode(lesson.messages, lesson.tools), np.array(reply, np.int32)))
    rows = _fitting(rows, lessons, config)
    trainable = TrainableModel(model, settings, Ranks(device), keep_reference=False)
    yield from fine_tune(trainable, rows, config)
    with out as folder:
        trainable.save_merged(folder)
        chat.tokenizer.save_pretrained(folder)


def _fitting(rows: list[Row], lessons: list[Demonstration], config: Config) -> list[Row]:
    """The rows whose prompts are within the limit. More than `rollout.max_set_aside` that are not stop the run."""
    long = [at for at, row in enumerate(rows) if len(row.prompt) > config.rollout.max_prompt_tokens]
    if len(long) > config.rollout.max_set_aside * len(rows):
        require_prompt_fits(len(rows[long[0]].prompt), lessons[long[0]].task, config)
    if long:
        reason = "%d demonstrated steps are left out as over rollout.max_prompt_tokens, the first on %s"
        logger.warning(reason, len(long), lessons[long[0]].task)
    return [row for row in rows if len(row.prompt) <= config.rollout.max_prompt_tokens]


def _tiny_chat(lessons: list[Demonstration], config: Config) -> Chat:
    """A tokenizer that has the lessons' words, with a chat template if they need one."""
    template = config.model.chat_template or ("hermes" if config.env.is_chat else None)

    def made_from(texts: Iterable[str]) -> Chat:
        return Chat(tiny_tokenizer(texts)).with_template(template, config.env.template_args)

    if not template:
        return made_from(text for lesson in lessons for text in (lesson.prompt, lesson.reply))
    render = made_from([]).render
    return made_from(render(lesson.messages, lesson.tools) + lesson.reply for lesson in lessons)
