"""The adapter for an OpenEnv server.

It speaks the server's WebSocket protocol itself, since the `openenv` package cannot be installed beside vLLM: the two
need different versions of `mcp`.
"""

import asyncio
import json
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import aiohttp

from envs.checked import is_metric, stated_success
from envs.conversations import image_source
from envs.gym_text import GymText
from envs.protocol import Observation
from envs.tools import Tool, ToolError
from t2spo_ray.errors import ConfigError

FULL_SERVER_SECONDS = 0.1
"""How long to wait before asking a full server for a session again."""


class OpenEnv:
    """The environment that a server at `url` serves. A task is a seed for its `reset`.

    `text` names the observation's field to show. The other options go to the server's `reset`.
    """

    seeds = GymText.seeds
    tasks = GymText.tasks

    def __init__(self, url: str, text: str | None = None, **options: Any) -> None:
        self._url = url.rstrip("/")
        self._text = text
        self._options = options
        self._http = aiohttp.ClientSession(raise_for_status=True)
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self._incoming: asyncio.Task[aiohttp.WSMessage]
        """The socket's next message. aiohttp answers the server's pings only while something waits for one."""
        self._action: dict[str, Any] = {}
        """The JSON schema of the server's actions."""

    async def reset(self, task: str) -> Observation:
        if not self._action:
            async with self._http.get(f"{self._url}/schema") as answer:
                self._action = (await answer.json())["action"]
            self._action.get("properties", {}).pop("metadata", None)
        while True:
            await self.end_episode()
            self._socket = await self._http.ws_connect(f"{self._url}/ws", max_msg_size=0)
            self._incoming = asyncio.create_task(self._socket.receive())
            try:
                data = await self._ask("reset", self._options | {"seed": int(task)})
                break
            except _Full:
                await asyncio.sleep(FULL_SERVER_SECONDS)
        if self._text and self._text not in (fields := _fields(data)):
            raise ConfigError(f"env.options.text: an observation has no {self._text!r}, only: {', '.join(fields)}")
        return self._observation(data)

    async def step(self, action: str) -> Observation:
        """Send a reply as the action's one text field, or else read it as the action in JSON."""
        fields = self._action.get("required") or [*self._action.get("properties", ())]
        is_text = len(fields) == 1 and self._action["properties"][fields[0]].get("type") == "string"
        given = {fields[0]: action} if is_text and not self._has_tools else None
        with suppress(ValueError, RecursionError):
            given = given or json.loads(action)
        if isinstance(given, dict):
            with suppress(ToolError):
                return await self._act(given)
        return Observation(f"That is no action. An action has the fields: {', '.join(fields)}.", rejected=True)

    async def tools(self) -> list[Tool]:
        """The server's MCP tools, or else its action as one tool."""
        if not self._has_tools:
            parameters = {key: value for key, value in self._action.items() if key not in ("title", "description")}
            return [Tool("act", self._action.get("description", "Take an action."), parameters, self._act)]
        listed = (await self._ask("step", {"type": "list_tools"}))["observation"]["tools"]
        return [Tool(t["name"], t["description"], t["input_schema"], partial(self._call, t["name"])) for t in listed]

    async def end_episode(self) -> None:
        """Give the session back, since a server has only a few."""
        if self._socket:
            socket = self._socket
            self._socket = None
            await socket.close()

    async def close(self) -> None:
        await self.end_episode()
        await self._http.close()

    @property
    def _has_tools(self) -> bool:
        return "tool_name" in self._action.get("properties", ())

    async def _act(self, action: dict[str, Any]) -> Observation:
        return self._observation(await self._ask("step", action))

    async def _call(self, name: str, arguments: dict[str, Any]) -> Observation:
        data = await self._ask("step", {"type": "call_tool", "tool_name": name, "arguments": arguments})
        error = data["observation"].get("error")
        if error and not data.get("done"):
            if error["error_type"] in ("transport_error", "timeout"):
                raise ConnectionError(error["message"])
            return replace(self._observation(data, f"Error: {error['message']}"), rejected=True)
        result = data["observation"].get("result")
        images = []
        if isinstance(result, dict) and isinstance(result.get("content"), list):
            images = [image_source(part) for part in result["content"] if part.get("type") == "image"]
            result = "\n".join(part.get("text", "") for part in result["content"])
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
        return replace(self._observation(data, text), images=images)

    async def _ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        assert self._socket
        with suppress(ConnectionError):  # a full server says why, and then closes
            await self._socket.send_json({"type": kind, "data": data})
        message = await self._incoming
        if message.type != aiohttp.WSMsgType.TEXT:
            raise ConnectionError(f"the server at {self._url} closed the session")
        self._incoming = asyncio.create_task(self._socket.receive())
        answer = message.json()
        if answer["type"] != "error":
            return answer["data"]
        fault = {"CAPACITY_REACHED": _Full, "VALIDATION_ERROR": ToolError}.get(answer["data"].get("code"), RuntimeError)
        details = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in answer["data"].get("errors", ()))
        raise fault("; ".join(details) or answer["data"].get("message"))

    def _observation(self, data: dict[str, Any], text: str | None = None) -> Observation:
        fields = _fields(data)
        facts = (data["observation"].get("metadata") or {}) | fields
        done = bool(data.get("done"))
        if text is None:  # a last observation may have other fields than the one in `text`, and is then shown whole
            shown = next(iter(fields.values())) if len(fields) == 1 else fields.get(self._text or "", fields)
            text = shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)
        numbers = dict(item for item in facts.items() if is_metric(*item))
        return Observation(text, [], data.get("reward") or 0, done, stated_success(facts) and done, info=numbers)


def _fields(data: dict[str, Any]) -> dict[str, Any]:
    """The fields of the observation in a server's answer, or its metadata if it has no others."""
    fields = dict(data["observation"])
    metadata = fields.pop("metadata", None)
    return fields or metadata or {}


class _Full(Exception):
    """The server has no free session."""
