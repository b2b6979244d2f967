"""A rollout worker's HTTP server. It listens on loopback, and takes the keys of the episodes in play."""

import asyncio
import json
import os
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from aiohttp import web

from actors.rollout.agents.api import MODEL, ApiError, ChatRequest
from actors.rollout.agents.session import Session
from actors.rollout.limits import PromptTooLong
from envs import Endpoint
from t2spo_ray.config import Config

HOST = "127.0.0.1"
BASE_BYTES = 256 << 10
BYTES_PER_TOKEN = 32
"""A request may have this many bytes, and this many more for each of `rollout.max_prompt_tokens`."""


class ChatServer:
    """Serves `/v1/chat/completions` and `/v1/models`, on the event loop of the engine."""

    def __init__(self, config: Config) -> None:
        self._sessions: dict[str, Session] = {}
        self._max_bytes = BASE_BYTES + BYTES_PER_TOKEN * config.rollout.max_prompt_tokens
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
        key = secrets.token_urlsafe(24)
        self._sessions[key] = session
        try:
            yield Endpoint(self._base_url, key, MODEL)
        finally:
            del self._sessions[key]

    async def _listen(self) -> None:
        app = web.Application(middlewares=[_errors], client_max_size=self._max_bytes)
        app.router.add_post("/v1/chat/completions", self._complete)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._models)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        assert runner.server
        events = asyncio.get_running_loop()
        self._listener = await events.create_server(runner.server, sock=self._socket, backlog=socket.SOMAXCONN)

    def _session(self, request: web.Request) -> Session:
        session = self._sessions.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
        if not session:
            raise ApiError(401, "invalid_api_key", "this key is wrong, or its episode is over")
        return session

    async def _models(self, request: web.Request) -> web.Response:
        self._session(request)
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "t2spo"}
        return web.json_response(model if "name" in request.match_info else {"object": "list", "data": [model]})

    async def _complete(self, request: web.Request) -> web.Response:
        session = self._session(request)
        try:
            body = await request.read()  # which stops at the limit
        except web.HTTPRequestEntityTooLarge:
            fault = PromptTooLong(f"a request has over {self._max_bytes:,} bytes. Raise rollout.max_prompt_tokens")
            raise session.refuse_as_too_long(413, fault) from None
        asked = ChatRequest.parse(body)
        is_retry = request.headers.get("X-Stainless-Retry-Count", "0") != "0"
        completion = await self._session(request).complete(asked, body, is_retry=is_retry)  # it may have ended since
        if not asked.stream:
            return web.json_response(completion.whole())
        events = [*map(json.dumps, completion.chunks(asked.stream_options)), "[DONE]"]
        return web.Response(text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream")


@web.middleware
async def _errors(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    """Gives every error OpenAI's shape."""
    try:
        return await handler(request)
    except web.HTTPException as refusal:
        served = "only POST /v1/chat/completions and GET /v1/models are served"
        error = ApiError(refusal.status, "unknown_url", f"{request.method} {request.path}: {served}")
    except ApiError as raised:
        error = raised
    return web.json_response(error.body, status=error.status, headers={"X-Should-Retry": "false"})
