"""The requests, answers and errors of OpenAI's chat API."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError, field_validator

from t2spo_ray.modeling.tool_calls import ParsedReply
from t2spo_ray.types import Message, ToolCall, ToolSchema

MODEL = "policy"
REFUSED: dict[str, tuple[object, ...]] = {
    "n": (None, 1),
    "tool_choice": (None, "auto", "none"),
    "response_format": (None, {"type": "text"}),
    "logit_bias": (None, {}),
    "logprobs": (None, False),
    "functions": (None, []),
}
"""Settings that an agent could not do without, and that training cannot honour, with the values that are allowed."""


class ApiError(Exception):
    """An answer with an error's status."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _Function(BaseModel):
    name: str
    arguments: str


class _Call(BaseModel):
    id: str = ""
    function: _Function


class ChatMessage(BaseModel):
    """A message of a request. Only text is served."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_TextPart] | str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        """The content, as one string."""
        return "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content or ""

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        """The tool calls, with their arguments decoded."""
        try:
            made = [each.function for each in self.tool_calls or ()]
            return tuple(ToolCall(each.name, {**json.loads(each.arguments or "{}")}) for each in made)
        except (ValueError, TypeError, RecursionError):
            raise ApiError(400, "invalid_value", "a tool call's arguments are no JSON object", "messages") from None

    def for_template(self) -> Message:
        """The message as chat templates take it."""
        message: Message = {"role": "system" if self.role == "developer" else self.role, "content": self.text}
        if self.tool_calls:
            pairs = zip(self.tool_calls, self.calls, strict=True)
            message["tool_calls"] = [{"id": given.id, "type": "function", "function": vars(c)} for given, c in pairs]
        return message | ({"tool_call_id": self.tool_call_id} if self.tool_call_id else {})


class _Definition(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Definition


class _StreamOptions(BaseModel):
    include_usage: bool = False


class ChatRequest(BaseModel):
    """What is honoured of a request. Any other setting is overruled, unless it is one of `REFUSED`."""

    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[_Tool] | None = None
    tool_choice: Any = None
    stop: list[Annotated[str, Field(min_length=1)]] = Field([], max_length=16)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop or []

    @classmethod
    def parse(cls, body: bytes) -> "ChatRequest":
        """The request in a body."""
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"]))
            raise ApiError(400, "invalid_value", f"{param or 'the body'}: {first['msg']}", param or None) from None
        given = json.loads(body)
        for name, allowed in REFUSED.items():
            if given.get(name) not in allowed:
                reason = f"{name} is not served: training samples one reply, from the policy's own distribution"
                raise ApiError(400, "unsupported_parameter", reason, name)
        return request

    @property
    def tool_schemas(self) -> list[ToolSchema]:
        """The tools that the policy is shown."""
        return [tool.model_dump(exclude_none=True) for tool in self.tools or () if self.tool_choice != "none"]


@dataclass(frozen=True)
class Completion:
    """The answer to a request."""

    id: str
    reply: ParsedReply
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int

    def whole(self) -> dict[str, Any]:
        """The answer as one object."""
        choice = {"index": 0, "message": self._message(), "logprobs": None, "finish_reason": self.finish_reason}
        return self._head("chat.completion") | {"choices": [choice], "usage": self._usage()}

    def chunks(self, options: _StreamOptions | None) -> Iterator[dict[str, Any]]:
        """The answer as the objects of a stream."""
        head = self._head("chat.completion.chunk")
        delta = self._message()
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": self.finish_reason}]}
        if options and options.include_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def _head(self, kind: str) -> dict[str, Any]:
        return {"id": f"chatcmpl-{self.id}", "object": kind, "created": int(time.time()), "model": MODEL}

    def _message(self) -> dict[str, Any]:
        reply = self.reply
        message: dict[str, Any] = {"role": "assistant", "content": reply.content}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            functions = [{"name": call.name, "arguments": json.dumps(call.arguments)} for call in reply.calls]
            calls = [{"id": f"call_{self.id}_{n}", "type": "function", "function": f} for n, f in enumerate(functions)]
            message |= {"content": reply.content or None, "tool_calls": calls}
        return message

    def _usage(self) -> dict[str, int]:
        read = self.prompt_tokens
        written = self.completion_tokens
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
