"""An agent's episode with a model behind a URL. Each call is passed on, and is a step."""

import asyncio
from dataclasses import replace

from actors.rollout.agents.api import ApiError, ChatRequest, Completion
from actors.rollout.agents.session import Call, Session
from actors.rollout.limits import PromptTooLong
from actors.rollout.remote import RemotePolicy
from envs.conversations import for_template


class RemoteSession(Session):
    """A `Session` whose policy is a `RemotePolicy`."""

    _policy: RemotePolicy  # type: ignore[assignment]

    async def complete(self, request: ChatRequest, body: bytes, *, is_retry: bool) -> Completion:
        try:
            return await super().complete(request, body, is_retry=is_retry)
        except ApiError:
            if not isinstance(fault := self.failure, PromptTooLong):
                raise
            self.failure = None
            raise self.refuse_as_too_long(400, fault) from None

    def count_tokens(self, request: ChatRequest) -> int:
        raise ApiError(404, "unknown_url", "the chat API of --url cannot count tokens")

    def _accept(self, request: ChatRequest) -> asyncio.Task[Call]:
        self._require_steps_left()
        self.refused_at.clear()
        self._tasks.append(asyncio.create_task(self._forward(request)))
        return self._tasks[-1]

    async def _forward(self, request: ChatRequest) -> Call:
        messages, tools = for_template(request.messages), request.tool_schemas
        options = request.model_dump(include={"tool_choice", "parallel_tool_calls"}, exclude_none=True) if tools else {}
        if request.json_schema is not None:
            schema = {"name": "reply", "schema": request.json_schema}
            options["response_format"] = {"type": "json_schema", "json_schema": schema}
        limit = self._config.rollout.max_reply_tokens
        options |= {"stop": request.stop or None, "max_completion_tokens": min(request.max_tokens or limit, limit)}
        answer = await self._policy.complete(messages, tools, **options)
        return self._call(messages, tools, replace(answer, model=self.model), answer.reply.content)
