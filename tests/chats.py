"""A tokenizer with a chat template, and an engine that says what a test tells it to."""

import asyncio
from contextlib import closing

import numpy as np

import envs
from actors.rollout.engines.partial_reply import PartialReply
from actors.rollout.loop import RolloutLoop
from actors.rollout.policies import ModelPolicy
from learner.tiny import tiny_tokenizer
from t2spo_ray.config.loading import load_config
from t2spo_ray.method.registry import algorithm_needs
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.types import Assignment

WORDS = "user assistant system hello there what is the sum tool_call name arguments add answer think "


def chat(template=None, **arguments):
    tokenizer = tiny_tokenizer([WORDS * 3])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>"]})
    tokenizer.chat_template = template
    return Chat(tokenizer).with_template(None if template else "hermes", arguments)


def spelled(chat, text):
    """A reply with one token for each character, which is not how the text encodes."""
    return [*(token for character in text for token in chat.encode_text(character)), chat.tokenizer.eos_token_id]


def has(ids, part):
    return any([*ids[at : at + len(part)]] == [*part] for at in range(len(ids)))


class Scripted:
    """Gives `replies` in turn, or `replies(prompt)`."""

    def __init__(self, chat, replies, seconds=0):
        self.chat, self.requests, self.seconds = chat, [], seconds
        self.replies = replies if callable(replies) else lambda _: replies[(len(self.requests) - 1) % len(replies)]

    async def generate(self, request):
        self.requests.append(request)
        partial = PartialReply(request, self.chat.stop_ids, 400)
        for token in spelled(self.chat, self.replies(self.chat.tokenizer.decode(request.prompt))):
            if not partial.done:
                partial.add(token, np.log(0.5))
        await asyncio.sleep(self.seconds)
        return partial.reply()


def play(name, replies, *overrides, count=1, seconds=0, task=None, set_aside=False):
    """Episodes of the environment or agent, and the engine."""
    config = load_config("agent", [f"env.name={name}", "rollout.retries=0", *overrides])
    task = task or envs.load(config.env).checked_tasks("train")[0]
    return play_config(config, replies, [task] * count, seconds=seconds, set_aside=set_aside)


def play_config(config, replies, tasks, *, seconds=0, set_aside=False):
    """An episode on each task, and the engine. Equal tasks are a group."""
    words = chat()
    engine = Scripted(words, replies, seconds)
    assignments = [Assignment(task, 1, tasks.index(task), at, at, 1.0) for at, task in enumerate(tasks)]

    async def collect():
        policy = ModelPolicy(engine, words, config)
        critic = algorithm_needs(config).critic
        with closing(RolloutLoop(policy, envs.load(config.env), config, has_critic=critic)) as loop:
            return await loop.collect(assignments, set_aside=set_aside)

    return asyncio.run(collect()), engine


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
