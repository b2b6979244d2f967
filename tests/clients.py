"""One agent for each client library, with that library's defaults. A task is a client's name.

Each adds 1 and 2, with a tool if the library has them.
"""

import asyncio

import pydantic

from envs import Outcome

QUESTION = "What is 1 + 2?"


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


class Sum(pydantic.BaseModel):
    total: int


def openai_agents(endpoint):
    import agents
    from openai import AsyncOpenAI

    async def run():
        provider = agents.OpenAIProvider(
            openai_client=AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        )
        agent = agents.Agent("adder", model=endpoint.model, tools=[agents.function_tool(add)], output_type=Sum)
        result = agents.Runner.run_streamed(agent, QUESTION, run_config=agents.RunConfig(model_provider=provider))
        async for _ in result.stream_events():
            pass
        return result.final_output.total

    return asyncio.run(run())


def pydantic_ai(endpoint):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=endpoint.base_url, api_key=endpoint.api_key)
    agent = Agent(OpenAIResponsesModel(endpoint.model, provider=provider), tools=[add], output_type=Sum)
    return agent.run_sync(QUESTION).output.total


def dspy(endpoint):
    import dspy

    with dspy.context(lm=dspy.LM(f"openai/{endpoint.model}", api_base=endpoint.base_url, api_key=endpoint.api_key)):
        return dspy.Predict("question -> total: int")(question=QUESTION).total


def anthropic(endpoint):
    import anthropic

    client = anthropic.Anthropic(base_url=endpoint.base_url, api_key=endpoint.api_key)

    @anthropic.beta_tool
    def add(a: int, b: int) -> str:
        """Add two numbers."""
        return str(a + b)

    messages = [{"role": "user", "content": QUESTION}]
    runner = client.beta.messages.tool_runner(model=endpoint.model, max_tokens=1024, tools=[add], messages=messages)
    return runner.until_done().content[-1].text


def smolagents_tools(endpoint, kind="ToolCallingAgent"):
    import smolagents

    model = smolagents.OpenAIModel(endpoint.model, api_base=endpoint.base_url, api_key=endpoint.api_key)

    class Add(smolagents.Tool):
        name, description, output_type = "add", "Add two numbers.", "integer"
        inputs = dict.fromkeys("ab", {"type": "integer", "description": "A number."})  # noqa: RUF024

        def forward(self, a, b):
            return a + b

    return getattr(smolagents, kind)([Add()], model, verbosity_level=-1).run(QUESTION)


def smolagents_code(endpoint):
    return smolagents_tools(endpoint, "CodeAgent")


def langchain(endpoint):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=endpoint.model, base_url=endpoint.base_url, api_key=endpoint.api_key)
    return model.with_structured_output(Sum).invoke(QUESTION).total


CLIENTS = {
    each.__name__: each
    for each in (openai_agents, pydantic_ai, dspy, anthropic, smolagents_tools, smolagents_code, langchain)
}


class Clients:
    def tasks(self, split):
        return [*CLIENTS]

    def run(self, task, endpoint):
        try:
            return str(CLIENTS[task](endpoint)) == "3"
        except Exception as error:
            print(task, repr(error)[:300])
            return Outcome(len(str(error)) % 7 / 10, False)  # so that a random policy has something to learn
