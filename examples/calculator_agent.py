"""An agent written with the OpenAI Agents SDK (`pip install openai-agents`). It imports nothing of t2spo-ray.

t2spo train agent env.name=examples/calculator_agent.py model.chat_template=hermes
"""

import random
import re
from typing import Any

from agents import Agent, OpenAIResponsesModel, RunConfig, Runner, function_tool
from openai import AsyncOpenAI


@function_tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


class CalculatorAgent:
    def __init__(self, largest: int = 9999) -> None:
        self.largest = largest

    def tasks(self, split: str) -> list[str]:
        pairs = random.Random(0).sample(range(self.largest**2), min(1000, self.largest**2))
        sums = [f"{pair // self.largest + 1} + {pair % self.largest + 1}" for pair in pairs]
        return {"test": sums[: len(sums) // 16], "train": sums[len(sums) // 16 :]}[split]

    async def run(self, task: str, endpoint: Any) -> bool:
        async with AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
            agent = Agent("calculator", model=OpenAIResponsesModel(endpoint.model, client), tools=[add])
            result = await Runner.run(agent, f"What is {task}?", run_config=RunConfig(tracing_disabled=True))
        return re.findall(r"\d+", result.final_output)[-1:] == [str(sum(map(int, task.split(" + "))))]
