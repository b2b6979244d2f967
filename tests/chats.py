"""A tokenizer with a chat template, and an engine that says what a test tells it to."""

import asyncio
import threading
from contextlib import closing
from importlib.util import find_spec
from multiprocessing import Pipe
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import envs
from actors.rollout.agents import host, hosted
from actors.rollout.engines.partial_reply import PartialReply
from actors.rollout.loop import RolloutLoop
from actors.rollout.policies import ModelPolicy
from learner.tiny import tiny_tokenizer
from t2spo_ray.config.loading import load_config
from t2spo_ray.method.registry import algorithm_needs
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.messages import MessageEncoder
from t2spo_ray.runs.schedule import derive_seed
from t2spo_ray.types import Assignment

WORDS = "user assistant system hello there what is the sum tool_call name arguments add answer think "
AGENT = """
from tests import chats

class Agent:
    def tasks(self, split): return [split]
    def run(self, task, endpoint): return chats.agent(endpoint)
"""


def chat(template=None, **arguments):
    tokenizer = tiny_tokenizer([WORDS * 3])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>"]})
    tokenizer.chat_template = template
    return Chat(tokenizer).with_template(None if template else "hermes", arguments)


def real_chat(name):
    """With a model's real chat template, of which TRL ships copies."""
    if not (trl := find_spec("trl")):
        pytest.skip("TRL is not installed")
    return chat(Path(trl.origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text())


def spelled(chat, text):
    """A reply with one token for each character, which is not how the text encodes."""
    return [*(token for character in text for token in chat.encode_text(character)), chat.tokenizer.eos_token_id]


def has(ids, part):
    return any([*ids[at : at + len(part)]] == [*part] for at in range(len(ids)))


class Scripted:
    """Gives `replies` in turn, or `replies(prompt)`. A `dict` has an environment's one reply by its episode's seed."""

    def __init__(self, chat, replies, seconds=0):
        self.chat, self.requests, self.seconds = chat, [], seconds
        fixed = replies.items() if isinstance(replies, dict) else ()
        self.by_seed = {derive_seed(seed, step): text for seed, text in fixed for step in range(8)}
        self.replies = replies if callable(replies) else lambda _: replies[(len(self.requests) - 1) % len(replies)]

    async def generate(self, request):
        self.requests.append(request)
        partial = PartialReply(request, self.chat.stop_ids, 400)
        text = (
            self.by_seed.get(request.seed)
            if self.by_seed
            else self.replies(self.chat.tokenizer.decode(request.prompt.ids))
        )
        for token in spelled(self.chat, text):
            if not partial.done:
                partial.add(token, np.log(0.5))
        await asyncio.sleep(self.seconds)
        return partial.reply()


def play(name, replies, *overrides, count=1, task=None, **options):
    """Episodes of the environment or agent, and the engine."""
    config = load_config("agent", [f"env.name={name}", "rollout.retries=0", *overrides])
    task = task or envs.load(config.env).checked_tasks("train")[0]
    return play_config(config, replies, [task] * count, **options)


def play_config(config, replies, tasks, *, seconds=0, set_aside=False, words=None):
    """An episode on each task, and the engine. Equal tasks are a group."""
    words = words or chat()
    engine = Scripted(words, replies, seconds)
    assignments = [Assignment(task, 1, tasks.index(task), at, at, 1.0) for at, task in enumerate(tasks)]

    async def collect():
        policy = ModelPolicy(engine, words, config)
        critic = algorithm_needs(config).critic
        with closing(RolloutLoop(policy, envs.load(config.env), config, has_critic=critic)) as loop:
            return await loop.collect(assignments, set_aside=set_aside)

    return asyncio.run(collect()), engine


class HostInThreads(hosted.Host):
    """Serves agents from threads of the test's own process, in which they can be closures."""

    def __init__(self, spec, *, isolated):
        self.spec, self.busy, self.connections = spec, 0, set()
        self._control, self.ending = Pipe()[0], threading.Thread()

    def connect(self):
        ours, theirs = Pipe()
        threading.Thread(target=host.serve, args=[self.spec, theirs], daemon=True).start()
        self.connections.add(ours)
        return ours


def play_function(folder, agent, replies=("hello there",), *overrides, **options):
    """The first episode of an agent that is a function of the endpoint, and the engine. It may make assertions."""
    (folder / "agent.py").write_text(AGENT)
    with patch(f"{__name__}.agent", agent, create=True), patch.object(hosted, "Host", HostInThreads):
        episodes, engine = play(folder / "agent.py", replies, *overrides, **options)
    assert not any(sign in each.error for each in episodes for sign in ("AssertionError", "Failed")), episodes[0].error
    return episodes[0], engine


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def written_reply(words, message):
    """The text that a model samples to give an assistant's message."""
    return words.tokenizer.decode(MessageEncoder(words).encode_reply(message)[:-1])
