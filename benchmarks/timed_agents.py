"""The agents of `benchmarks.agents`, in a file that their process can load without torch.

As a program it plays a round of `SlowAgent`s, with nothing of ours, for each line `URL COUNT` that it reads.
"""

import asyncio
import http.client
import json
import sys
import time
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from openai import AsyncOpenAI

from envs import Endpoint, Outcome, Tool

CALLS = 4
TOOL_SECONDS = 0.5
TURNS = 20
RESULT = "It is cold and clear in Oslo, with a light wind from the north. " * 3


def search(query: str) -> str:
    """Search the web."""
    time.sleep(TOOL_SECONDS)
    return RESULT


SCHEMA = Tool.of(search).schema


class SlowAgent:
    """An agent on the official client, whose tool waits."""

    client = AsyncOpenAI(api_key="none")

    def tasks(self, split: str) -> list[str]:
        return [split]

    async def run(self, task: str, endpoint: Endpoint) -> bool:
        client = self.client.with_options(base_url=endpoint.base_url, api_key=endpoint.api_key)
        messages: list[Any] = [{"role": "user", "content": f"Find {task}."}]
        for _ in range(CALLS):
            answer = await client.chat.completions.create(model=endpoint.model, messages=messages, tools=[SCHEMA])
            await asyncio.sleep(TOOL_SECONDS)
            message = answer.choices[0].message
            messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": RESULT}]
        return True


class Stopwatch:
    """An agent that times its calls, over bare HTTP, since a client's own work is not the endpoint's."""

    tasks = SlowAgent.tasks

    def run(self, task: str, endpoint: Endpoint) -> Outcome:
        messages = [{"role": "user", "content": f"Find {task}."}]
        headers = {"Authorization": f"Bearer {endpoint.api_key}"}
        seconds = {}
        with closing(http.client.HTTPConnection(urlsplit(endpoint.base_url).netloc)) as connection:
            for turn in range(TURNS):
                body = json.dumps({"messages": messages, "tools": [SCHEMA]}).encode()
                began = time.perf_counter()
                connection.request("POST", "/v1/chat/completions", body, headers)
                answer = connection.getresponse().read()
                seconds[str(turn)] = time.perf_counter() - began
                messages.append(json.loads(answer)["choices"][0]["message"])
                messages.append({"role": "tool", "content": f"{task}{turn} {RESULT}"})
        return Outcome(1, True, seconds)


async def play_rounds() -> None:
    for line in sys.stdin:
        url, count = line.split()
        endpoint = Endpoint(url, "none", "policy")
        await asyncio.gather(*(SlowAgent().run(f"task {number}", endpoint) for number in range(int(count))))
        print("done", flush=True)


if __name__ == "__main__":
    asyncio.run(play_rounds())
