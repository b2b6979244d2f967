"""The same task as an agent on the OpenAI Agents SDK (`pip install openai-agents`). It imports nothing of t2spo-ray."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner, function_tool
from openai import AsyncOpenAI


@function_tool
def sql(query: str) -> str:
    """staff1, staff2: name, team. teams1, teams2: team, city, boss"""
    with closing(sqlite3.connect(Path(__file__).with_name("company.db").as_uri() + "?mode=ro", uri=True)) as db:
        db.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # so that a query can open no other file
        return json.dumps(db.execute(query).fetchmany(3))


class Analyst:
    async def run(self, row, endpoint):
        async with AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
            agent = Agent("analyst", model=OpenAIChatCompletionsModel(endpoint.model, client), tools=[sql])
            result = await Runner.run(agent, row["prompt"], run_config=RunConfig(tracing_disabled=True))
        return result.final_output.strip() == row["answer"]
