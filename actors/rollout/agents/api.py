"""The one request and the one answer that every API is translated to, and the endpoint's errors."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, Field, model_validator

from envs.conversations import ChatMessage
from t2spo_ray.modeling.tool_calls import ParsedReply
from t2spo_ray.text import without_secrets
from t2spo_ray.types import ToolCall, ToolSchema

Json = dict[str, Any]
Stored = dict[str, list[Json]]
"""What an episode's later requests can refer to, by its id."""


class ApiError(Exception):
    """An answer with an error's status, in a shape that the clients of both makers read."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.code = code
        self.body = {"type": "error", "error": {"message": message, "type": kind, "param": param, "code": code}}


class _Function(BaseModel):
    name: str
    arguments: Json | pydantic.Json[Json] | str = Field({}, union_mode="left_to_right")
    """Text that is no JSON object stays text, since the policy may have written it."""


class _Call(BaseModel):
    id: str = ""
    type: str = "function"
    function: _Function


class _Message(ChatMessage):
    tool_calls: list[_Call] | None = None  # type: ignore[assignment]


class _Definition(BaseModel):
    name: str
    description: str | None = None
    parameters: Json | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Definition


class ChatRequest(BaseModel):
    """What is honoured of a request, under the names that OpenAI's chat API has for it."""

    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool | None = None
    parallel_tool_calls: bool | None = None
    json_schema: Json | None = None
    """The schema that the reply's content must fit."""
    stop: list[Annotated[str, Field(min_length=1)]] = Field([], max_length=16)
    max_tokens: int | None = Field(None, ge=1)
    n: Literal[1] | None = None

    @property
    def tool_schemas(self) -> list[ToolSchema]:
        """The tools that the policy is shown."""
        tools = [tool.model_dump(exclude_none=True) for tool in self.tools or () if self.tool_choice != "none"]
        return without_secrets(tools)

    @model_validator(mode="before")
    @classmethod
    def _keep_allowed_tools(cls, given: Json) -> Json:
        """A `tool_choice` of `allowed_tools` becomes its mode, with only those tools."""
        choice = given.get("tool_choice")
        if not (isinstance(choice, dict) and choice.get("type") == "allowed_tools"):
            return given
        allowed = choice.get("allowed_tools", choice)
        names = [tool.get("function", tool)["name"] for tool in allowed["tools"]]
        tools = [tool for tool in given["tools"] if tool["function"]["name"] in names]
        return given | {"tools": tools, "tool_choice": allowed["mode"]}


def schema_of(wanted: Json | None) -> Json | None:
    """The JSON schema in any API's format for a reply. None for free text."""
    if not wanted or wanted["type"] == "text":
        return None
    return {"type": "object"} if wanted["type"] == "json_object" else wanted.get("json_schema", wanted)["schema"]


@dataclass(frozen=True)
class Completion:
    """The answer to a request."""

    id: str
    model: str
    reply: ParsedReply
    finish_reason: str
    """As the chat API has it: `stop`, `tool_calls` or `length`."""
    stop_string: str | None
    prompt_tokens: int
    completion_tokens: int

    @property
    def calls(self) -> dict[str, ToolCall]:
        """The reply's tool calls, by their ids."""
        return {f"call_{self.id}_{number}": call for number, call in enumerate(self.reply.calls)}
