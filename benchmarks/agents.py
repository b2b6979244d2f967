"""What conversations, slow tools and the endpoint cost, each beside its ideal in the same run.

    python -m benchmarks.agents

The engine answers at once, so that only the rollout's own time shows. The tokenizer is SmolLM2's.
"""

import asyncio
import http.client
import json
import time
from collections.abc import Callable
from contextlib import closing
from statistics import median
from typing import Any, ClassVar
from urllib.parse import urlsplit

import numpy as np
import torch
from openai import AsyncOpenAI
from transformers import LlamaConfig, LlamaForCausalLM

from actors.rollout.engines import Request
from actors.rollout.loop import RolloutLoop
from actors.rollout.policies import ModelPolicy
from envs import Endpoint, Observation, Tool
from envs.own import ClassSpec
from learner.batching import Row
from learner.model import TrainableModel
from learner.ranks import Ranks
from t2spo_ray.config import Config
from t2spo_ray.config.loading import load_config
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.hub import fetch_policy
from t2spo_ray.types import Assignment, Episode, Reply

EPISODES, CALLS, TOOL_SECONDS, TURNS = 256, 4, 0.5, 20
CALL = '<tool_call>\n{"name": "search", "arguments": {"query": "the weather in Oslo"}}\n</tool_call>'
RESULT = "It is cold and clear in Oslo, with a light wind from the north. " * 3


def search(query: str) -> str:
    """Search the web."""
    time.sleep(TOOL_SECONDS)
    return RESULT


class SlowTool:
    """An environment whose tool blocks."""

    blocking, tools = True, (search,)

    def tasks(self, split: str) -> list[str]:
        return [split]

    def reset(self, task: str) -> Observation:
        return Observation(f"Find {task}.")

    def step(self, action: str) -> Observation:
        return Observation("", done=True)


class SlowAgent:
    """An agent on the official client, whose tool waits as long."""

    tasks, client = SlowTool.tasks, AsyncOpenAI(api_key="none")

    async def run(self, task: str, endpoint: Endpoint) -> bool:
        client = self.client.with_options(base_url=endpoint.base_url, api_key=endpoint.api_key)
        messages: list[Any] = [{"role": "user", "content": f"Find {task}."}]
        for _ in range(CALLS):
            answer = await client.chat.completions.create(model="policy", messages=messages, tools=[SCHEMA])
            await asyncio.sleep(TOOL_SECONDS)
            message = answer.choices[0].message
            messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": RESULT}]
        return True


class Stopwatch:
    """An agent that times its calls, over bare HTTP, since a client's own work is not the endpoint's."""

    tasks = SlowTool.tasks
    seconds: ClassVar[list[float]] = []

    def run(self, task: str, endpoint: Endpoint) -> bool:
        messages = [{"role": "user", "content": f"Find {task}."}]
        with closing(http.client.HTTPConnection(urlsplit(endpoint.base_url).netloc)) as connection:
            for turn in range(TURNS):
                body, began = json.dumps({"messages": messages, "tools": [SCHEMA]}).encode(), time.perf_counter()
                connection.request(
                    "POST", "/v1/chat/completions", body, {"Authorization": f"Bearer {endpoint.api_key}"}
                )
                answer = connection.getresponse().read()
                self.seconds.append(time.perf_counter() - began)
                messages += [
                    json.loads(answer)["choices"][0]["message"],
                    {"role": "tool", "content": f"{task}{turn} {RESULT}"},
                ]
        return True


SCHEMA = Tool.of(search).schema


class Instant:
    """An engine that always calls the tool."""

    def __init__(self, chat: Chat) -> None:
        self._ids = np.array(chat.encode_reply(CALL), np.int32)

    async def generate(self, request: Request) -> Reply:
        return Reply(self._ids, np.zeros(len(self._ids), np.float32))


def settings(*overrides: str) -> Config:
    return load_config("agent", ["model.chat_template=hermes", "env.name=recall", "rollout.retries=0", *overrides])


def seconds_to_play(kind: type, count: int, config: Config) -> float:
    """The time of a second round, as environments are built once."""

    async def play() -> float:
        with closing(
            RolloutLoop(ModelPolicy(Instant(chat), chat, config), ClassSpec(config.env, kind, {}), config)
        ) as loop:
            for round in (1, 2):
                began = time.perf_counter()
                assignments = [Assignment(f"task {round} {n}", round, n, 0, n, 1.0) for n in range(count)]
                episodes: list[Episode] = await loop.collect(assignments)
            assert all(len(episode.steps) == config.env.max_steps for episode in episodes)
            return time.perf_counter() - began

    chat = Chat.load(fetch_policy(config.model).folder, config)
    return asyncio.run(play())


def conversation_cost(packing: bool) -> float:
    """The learner's time for the rows of a conversation, over that for its last row alone."""
    shape = LlamaConfig(
        hidden_size=192, intermediate_size=512, num_hidden_layers=3, num_attention_heads=3, vocab_size=4096
    )
    policy = TrainableModel(
        LlamaForCausalLM(shape), settings(f"model.packing={packing}"), Ranks("cpu"), keep_reference=False
    )
    tokens = np.random.default_rng(0).integers(0, 4096, 100 * TURNS).astype(np.int32)
    rows = [Row(tokens[: at + 70], tokens[at + 70 : at + 100]) for at in range(0, len(tokens), 100)]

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
    crowd, ideal = [f"rollout.concurrency={EPISODES}", f"env.max_steps={CALLS}"], CALLS * TOOL_SECONDS
    tools = settings(*crowd, "env.context=conversation", "env.reply=tools")
    found = {
        "tool episodes over the ideal": seconds_to_play(SlowTool, EPISODES, tools) / ideal,
        "agent episodes over the ideal": seconds_to_play(SlowAgent, EPISODES, settings(*crowd)) / ideal,
    }
    seconds_to_play(
        Stopwatch, 10, settings("rollout.concurrency=1", f"env.max_steps={TURNS}", "rollout.max_prompt_tokens=4096")
    )
    found["milliseconds a call, median"], found["and 95th percentile"] = 1000 * np.percentile(
        Stopwatch.seconds, [50, 95]
    )
    found |= {
        f"conversation over its last row, {name}": conversation_cost(name == "packed") for name in ("packed", "padded")
    }
    print(json.dumps({key: round(value, 2) for key, value in found.items()}))


if __name__ == "__main__":
    main()
