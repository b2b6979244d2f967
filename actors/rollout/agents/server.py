"""A rollout worker's HTTP server. It listens on loopback, and takes the keys of the episodes in play."""

import asyncio
import json
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from aiohttp import web
from pydantic import ValidationError

from actors.rollout.agents import apis
from actors.rollout.agents.api import ApiError, ChatRequest, Json
from actors.rollout.agents.host import KEY_PREFIX
from actors.rollout.agents.session import Session
from actors.rollout.limits import PromptTooLong
from envs import Endpoint
from t2spo_ray.config import Config
from t2spo_ray.modeling.tool_calls import UNREADABLE

HOST = "127.0.0.1"
BASE_BYTES = 256 << 10
BYTES_PER_TOKEN = 32
"""A request may have this many bytes, and this many more for each of `rollout.max_prompt_tokens`."""
IMAGE_BYTES = 128 << 20
"""And this many more, if the policy takes images."""
REFUSED = (
    "logit_bias",
    "logprobs",
    "top_logprobs",
    "functions",
    "audio",
    "web_search_options",
    "background",
    "conversation",
    "prompt",
    "mcp_servers",
    "compaction",
)
"""Request parameters that we refuse, since an agent would depend on them. Other unknown ones are ignored."""


class ChatServer:
    """Serves the `apis` and the list of models, on the event loop of the engine."""

    def __init__(self, config: Config, *, takes_images: bool) -> None:
        self._sessions: dict[str, Session] = {}
        self._max_bytes = BASE_BYTES + BYTES_PER_TOKEN * config.rollout.prompt_tokens + IMAGE_BYTES * takes_images
        self._socket = socket.create_server((HOST, 0), backlog=socket.SOMAXCONN)
        self._base_url = f"http://{HOST}:{self._socket.getsockname()[1]}/v1"
        self._starting: asyncio.Task[None] | None = None
        self._listener: asyncio.Server | None = None
        # A cluster's HTTP proxy would otherwise get the agents' requests, and their keys.
        exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
        if exempt != "*" and HOST not in exempt.split(","):
            os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), f"{exempt},{HOST}".lstrip(",")))

    async def start(self) -> None:
        """Begin to serve, unless that has been done."""
        self._starting = self._starting or asyncio.create_task(self._listen())
        await asyncio.shield(self._starting)

    def close(self) -> None:
        """Take no more connections."""
        (self._listener or self._socket).close()

    @contextmanager
    def serving(self, session: Session) -> Iterator[Endpoint]:
        """A context in which a new key reaches this session."""
        key = KEY_PREFIX + secrets.token_hex(24)
        self._sessions[key] = session
        try:
            yield Endpoint(self._base_url, key, session.model)
        finally:
            del self._sessions[key]

    async def _listen(self) -> None:
        app = web.Application(client_max_size=self._max_bytes)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        assert runner.server
        events = asyncio.get_running_loop()
        self._listener = await events.create_server(runner.server, sock=self._socket, backlog=socket.SOMAXCONN)

    async def _handle(self, request: web.Request) -> web.Response:
        key = request.headers.get("X-Api-Key") or request.headers.get("Authorization", "").removeprefix("Bearer ")
        session = self._sessions.get(key)
        body = b""
        try:
            if not session:
                raise ApiError(401, "invalid_api_key", "this key is not endpoint.api_key, or its episode is over")
            body = await self._read(request, session)
            return await self._answer(request, body, session)
        except Exception as raised:
            error = raised if isinstance(raised, ApiError) else ApiError(500, "internal_error", repr(raised))
            if session:
                session.note_refusal(error, body)
            elif not key.startswith(KEY_PREFIX):  # the sender is unknown: it may be any agent that has not called yet
                for each in self._sessions.values():
                    if not each.has_called:
                        each.note_refusal(error, body)
            return web.json_response(error.body, status=error.status, headers={"X-Should-Retry": "false"})

    async def _read(self, request: web.Request, session: Session) -> bytes:
        try:
            return await request.read()  # which stops at the limit
        except web.HTTPRequestEntityTooLarge:
            fault = PromptTooLong(f"a request has over {self._max_bytes:,} bytes. Raise rollout.max_prompt_tokens")
            raise session.refuse_as_too_long(413, fault) from None

    async def _answer(self, request: web.Request, body: bytes, session: Session) -> web.Response:
        path = request.path.replace("/v1", "")  # Anthropic's clients add one of their own to the base URL
        if path.startswith("/models"):
            model = {"id": session.model, "object": "model", "created": 0, "owned_by": "t2spo"}
            return web.json_response({"object": "list", "data": [model]} if path == "/models" else model)
        is_count = path in apis.COUNTS
        path = apis.COUNTS.get(path, path)
        if path not in apis.MODULES:
            served = f"only {', '.join([*apis.MODULES, *apis.COUNTS])} and /models are served"
            raise ApiError(404, "unknown_url", f"{request.method} {request.path}: {served}")
        api = import_module(f"{apis.__name__}.{apis.MODULES[path]}")
        with _refusing_the_unreadable():
            given = session.parsed(body)
            for name in filter(given.get, REFUSED):
                raise ApiError(400, "unsupported_parameter", f"{name} cannot be honoured in training", name)
            asked = ChatRequest.model_validate(api.read(given, session.stored))
        if is_count:
            return web.json_response({"object": "response.input_tokens", "input_tokens": session.count_tokens(asked)})
        is_retry = request.headers.get("X-Stainless-Retry-Count", "0") != "0"
        answer = api.answer(await session.complete(asked, body, is_retry=is_retry), given, session.stored)
        if not given.get("stream"):
            return web.json_response(answer)
        return web.Response(text="".join(map(_event, api.events(answer, given))), content_type="text/event-stream")


@contextmanager
def _refusing_the_unreadable() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        deepest = max(error.errors(), key=lambda each: len(each["loc"]))
        param = ".".join(map(str, deepest["loc"]))
        raise ApiError(400, "invalid_value", f"{param}: {deepest['msg']}", param) from None
    except KeyError as error:
        raise ApiError(400, "invalid_value", f"{error} is missing, or unknown in this episode") from None
    except UNREADABLE as error:
        raise ApiError(400, "invalid_value", f"the request cannot be read: {error}") from None


def _event(data: Json | str) -> str:
    """A server-sent event."""
    if isinstance(data, str):
        return f"data: {data}\n\n"
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"
