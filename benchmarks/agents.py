"""What conversations, slow tools and the endpoint cost, each beside its ideal in the same run.

    python -m benchmarks.agents

The engine answers at once, so that only the rollout's own time shows. The tokenizer is SmolLM2's.
"""

import asyncio
import json
import os
import socket
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from statistics import median

import numpy as np
import torch
from aiohttp import web
from transformers import LlamaConfig, LlamaForCausalLM

import envs
from actors.rollout.agents.api import Completion
from actors.rollout.agents.apis import chat as chat_api
from actors.rollout.engines import Request
from actors.rollout.loop import RolloutLoop
from actors.rollout.policies import ModelPolicy
from benchmarks import timed_agents
from benchmarks.timed_agents import CALLS, TOOL_SECONDS, TURNS, search
from envs import EnvSpec, Observation, ToolCall
from envs.own import ClassSpec
from learner.batching import Row
from learner.model import TrainableModel
from learner.ranks import Ranks
from t2spo_ray.config import Config
from t2spo_ray.config.loading import load_config
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.hub import fetch_policy
from t2spo_ray.modeling.tool_calls import ParsedReply
from t2spo_ray.prompt import Prompt
from t2spo_ray.types import Assignment, Episode, Needs, Reply

EPISODES = 256
ROUNDS = 5
CROWD = (f"rollout.concurrency={EPISODES}", f"env.max_steps={CALLS}")
CALL = '<tool_call>\n{"name": "search", "arguments": {"query": "the weather in Oslo"}}\n</tool_call>'


class SlowTool:
    """An environment whose tool blocks."""

    blocking, tools = True, (search,)

    def tasks(self, split: str) -> list[str]:
        return [split]

    def reset(self, task: str) -> Observation:
        return Observation(f"Find {task}.")

    def step(self, action: str) -> Observation:
        return Observation("", done=True)


class Instant:
    """An engine that always calls the tool."""

    def __init__(self, chat: Chat) -> None:
        self._ids = np.array(chat.encode_reply(CALL), np.int32)

    async def generate(self, request: Request) -> Reply:
        return Reply(self._ids, np.zeros(len(self._ids), np.float32))


def settings(*overrides: str) -> Config:
    return load_config("agent", ["model.chat_template=hermes", "env.name=recall", "rollout.retries=0", *overrides])


@asynccontextmanager
async def rollout(spec: EnvSpec, config: Config, count: int) -> AsyncIterator[Callable[[], Awaitable[list[Episode]]]]:
    """A function that plays a round of new tasks. One round has been played, as environments are built once."""

    async def play() -> list[Episode]:
        assignments = [Assignment(f"task {time.time()} {n}", 1, n, 0, n, 1.0) for n in range(count)]
        episodes = await loop.collect(assignments)
        assert all(len(episode.steps) == config.env.max_steps for episode in episodes)
        return episodes

    chat = Chat.load(fetch_policy(config.model).folder, config)
    with closing(RolloutLoop(ModelPolicy(Instant(chat), chat, config), spec, config)) as loop:
        await play()
        yield play


@asynccontextmanager
async def bare_agents() -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """The same for `SlowAgent`s in a process of their own, and a server that has its answer ready."""
    reply = ParsedReply("", calls=(ToolCall("search", {"query": "the weather in Oslo"}),))
    ready = json.dumps(chat_api.answer(Completion("0", "policy", reply, "tool_calls", None, 1, 1), {}, {}))

    async def answer(request: web.BaseRequest) -> web.Response:
        await request.read()
        return web.json_response(text=ready)

    async def play() -> None:
        assert agents.stdin and agents.stdout
        agents.stdin.write(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1 {EPISODES}\n".encode())
        assert await agents.stdout.readline()

    events = asyncio.get_running_loop()
    server = await events.create_server(web.Server(answer, access_log=None), "127.0.0.1", 0, backlog=socket.SOMAXCONN)
    pipe = asyncio.subprocess.PIPE
    agents = await asyncio.create_subprocess_exec(sys.executable, "-m", timed_agents.__name__, stdin=pipe, stdout=pipe)
    with closing(server):
        await play()
        yield play
        agents.terminate()
        await agents.wait()


async def seconds(play: Callable[[], Awaitable[object]]) -> float:
    began = time.perf_counter()
    await play()
    return time.perf_counter() - began


async def tool_cost() -> float:
    """The time of episodes with a blocking tool, over that of the tool's calls in one."""
    config = settings(*CROWD, "env.context=conversation", "env.reply=tools")
    async with rollout(ClassSpec(config.env, SlowTool, {}), config, EPISODES) as play:
        return await seconds(play) / (CALLS * TOOL_SECONDS)


async def agent_costs() -> list[float]:
    """For rounds that alternate, the time of agents on the endpoint over their time on the bare server."""
    config = settings(*CROWD, f"env.name={timed_agents.__file__}:SlowAgent")
    async with rollout(envs.load(config.env), config, EPISODES) as ours, bare_agents() as bare:
        return [await seconds(ours) / await seconds(bare) for _ in range(ROUNDS)]


async def call_seconds() -> list[float]:
    """The time of each call in ten conversations, which are played in turn."""
    limits = ["rollout.concurrency=1", f"env.max_steps={TURNS}", "rollout.max_prompt_tokens=4096"]
    config = settings(*limits, f"env.name={timed_agents.__file__}:Stopwatch")
    async with rollout(envs.load(config.env), config, 10) as play:
        return [each for episode in await play() for each in episode.info.values()]


def conversation_cost(packing: bool) -> float:
    """The learner's time for the rows of a conversation, over that for its last row alone."""
    shape = LlamaConfig(
        hidden_size=192, intermediate_size=512, num_hidden_layers=3, num_attention_heads=3, vocab_size=4096
    )
    policy = TrainableModel(LlamaForCausalLM(shape), settings(f"model.packing={packing}"), Ranks("cpu"), Needs())
    tokens = np.random.default_rng(0).integers(0, 4096, 100 * TURNS).astype(np.int32)
    rows = [Row(Prompt(tokens[: at + 70]), tokens[at + 70 : at + 100]) for at in range(0, len(tokens), 100)]

    def timed(work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    def train(rows: list[Row]) -> None:
        for group, _ in policy.microbatches(rows, range(len(rows))):
            policy.forward.replies(policy.model, [rows[at] for at in group], 1.0)[0].sum().backward()

    return median(timed(lambda: train(rows)) / timed(lambda: train(rows[-1:])) for _ in range(15))


def main() -> None:
    torch.set_num_threads(1)
    ratios = asyncio.run(agent_costs())
    calls = asyncio.run(call_seconds())
    found = {
        "agents over the same on a bare server, median": median(ratios),
        "least": min(ratios),
        "most": max(ratios),
        "tool episodes over the ideal": asyncio.run(tool_cost()),
        "milliseconds a call, median": 1000 * median(calls),
        "and 95th percentile": 1000 * np.percentile(calls, 95),
        "conversation over its last row, packed": conversation_cost(packing=True),
        "conversation over its last row, padded": conversation_cost(packing=False),
        "load": os.getloadavg()[0],
    }
    print(json.dumps({key: round(value, 2) for key, value in found.items()}))


if __name__ == "__main__":
    main()
