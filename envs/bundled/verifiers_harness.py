"""A harness for `verifiers`: a chat with the task's tools. Its own `null` installs and starts a program for that."""

import json
from contextlib import AsyncExitStack
from typing import Any

import verifiers.v1 as vf
from openai import AsyncOpenAI, BadRequestError
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp

__all__ = ["ChatHarness"]


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    """It runs the model's calls until a reply has none."""

    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: dict[str, str], data: Any
    ) -> Any:
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        messages += [{"role": "user", "content": prompt}] if isinstance(prompt, str) else map(message_to_wire, prompt)
        async with AsyncOpenAI(base_url=endpoint, api_key=secret, timeout=None) as client, AsyncExitStack() as stack:
            urls = {name: {"url": url} for name, url in mcp_urls.items()}
            tools, names, servers = await connect_mcp({"mcpServers": urls}, stack)
            while True:
                try:
                    answer = await client.chat.completions.create(
                        model=ctx.model, messages=messages, tools=tools or None
                    )
                except BadRequestError:  # a limit on steps or tokens. The task still scores what was done
                    break
                reply = answer.choices[0].message
                messages.append(reply.model_dump(exclude_none=True))
                if not reply.tool_calls:
                    break
                for call in reply.tool_calls:
                    name = call.function.name
                    result = f"Error: there is no tool {name!r}"
                    if name in names:
                        result = await call_mcp(servers, names, name, json.loads(call.function.arguments))
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")
