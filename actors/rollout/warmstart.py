"""The warm start: a script plays the training tasks, and the policy learns to imitate it."""

import logging
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from actors.rollout.contexts import new_context
from actors.rollout.env_calls import EnvCrash, guarded, retried
from actors.rollout.limits import require_choices, require_prompt_fits
from actors.rollout.moves import Move, begin, perform, write_command
from envs import EnvSpec, Observation, Turn
from learner.batching import Row
from learner.model import TrainableModel
from learner.ranks import Ranks
from learner.supervised import fine_tune
from learner.tiny import tiny_model, tiny_tokenizer
from t2spo_ray.config import TINY, Config
from t2spo_ray.config.loading import with_settings
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.hub import fetch_policy
from t2spo_ray.modeling.messages import MessageEncoder, calling
from t2spo_ray.modeling.policy import load_policy
from t2spo_ray.runs.schedule import derive_seed, task_stream
from t2spo_ray.types import Message, ToolCall, ToolSchema

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Demonstration:
    """One step of the script, as a prompt and the reply to learn."""

    task: str
    prompt: str
    """The last of `messages`."""
    reply: str
    """Empty for a tool call, which the model's chat template words."""
    messages: Sequence[Message] = ()
    tools: Sequence[ToolSchema] = ()
    call: ToolCall | None = None


def demonstrations(env_spec: EnvSpec, config: Config) -> Iterator[Demonstration]:
    """The script's choice in each state that it meets. Noise sends it off its path; only mistakes are taught."""
    seed, think = derive_seed(config.run.seed, "demonstrations"), config.thinks
    prompter, rng, settings = env_spec.prompter(think=think), random.Random(seed), config.warmstart

    def at_random(past: Sequence[Turn], now: Observation) -> str:
        remedy = "warmstart.noise=0 warmstart.mistakes=0"
        return rng.choice(require_choices(prompter.choices(past, now), task, remedy))

    def demonstrate(task: str) -> list[Demonstration]:
        lessons: list[Demonstration] = []
        past: list[Turn] = []
        envs[:] = envs or [guarded(env_spec.make)]
        (now, tools), context = guarded(begin, envs[0], task, config), new_context(prompter, config.env)
        teacher = at_random if settings.mistakes == 1 else env_spec.teacher(envs[0], now, rng)
        while not now.done and len(past) < config.env.max_steps:
            action = guarded(teacher, past, now)
            if rng.random() < settings.mistakes:
                action = at_random(past, now)
            messages, call = context.messages(past, now), action if isinstance(action, ToolCall) else None
            lessons.append(Demonstration(task, messages[-1]["content"], say(action)["content"], messages, tools, call))
            played = at_random(past, now) if rng.random() < settings.noise else action
            move = Move.calling(played) if isinstance(played, ToolCall) else Move(played)
            past.append(Turn(now.text, move.action, now.actions))
            now, results, _ = guarded(perform, envs[0], move)
            context.record(say(played), results)
        return lessons

    def say(action: str | ToolCall) -> Message:
        if isinstance(action, ToolCall):
            return calling(action)
        return {"role": "assistant", "content": write_command(action, config, f"I should {action}." if think else None)}

    def close() -> None:
        while envs:
            with suppress(EnvCrash):
                guarded(envs.pop().close)

    envs, set_aside = [retried(env_spec.make, config.rollout.retries)], 0
    try:
        for task in task_stream(envs[0].tasks(config.env.split), seed, 0, settings.episodes):
            state = rng.getstate()
            for _ in range(config.rollout.retries + 1):
                try:
                    yield from demonstrate(task)
                    break
                except EnvCrash as crash:
                    fault = f"the environment crashed on {task} in the warm start, with {crash}"
                    rng.setstate(state)  # so that a passing fault changes no demonstration
                    close()
            else:
                logger.warning("a demonstration is set aside: %s", fault)
                if (set_aside := set_aside + 1) > (most := config.rollout.max_set_aside) * settings.episodes:
                    raise EnvCrash(
                        f"{fault}.\n{set_aside} demonstrations could not be played, over rollout.max_set_aside={most:g}"
                    )
    finally:
        close()


def warm_start(
    env_spec: EnvSpec, config: Config, out: AbstractContextManager[Path], device: str = "cpu"
) -> Iterator[float]:
    """Yield the loss of each step, and then write the policy, as a Hugging Face model, where `out` says."""
    lessons = list(demonstrations(env_spec, config))
    torch.manual_seed(config.run.seed)
    if config.model.name == TINY:
        chat = _tiny_chat(lessons, config)
        model = tiny_model(chat.tokenizer, config.model.tiny).to(device)
        settings = with_settings(config, {"learner.lora.rank": 0})  # random weights need more than adapters
    else:
        folder = fetch_policy(config.model).folder
        chat, model, settings = (
            Chat.load(folder, config),
            load_policy(folder, device, trust=config.model.trust_remote_code),
            config,
        )

    encoder = MessageEncoder(chat)
    replies = (chat.encode_reply(encoder.write_call(item.call) if item.call else item.reply) for item in lessons)
    rows = [Row(encoder.encode(item.messages, item.tools), np.array(next(replies), np.int32)) for item in lessons]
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
