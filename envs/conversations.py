"""Conversations as users store them: in OpenAI's `messages` format, or as chat templates take them."""

from typing import Any, Literal

from pydantic import BaseModel, Field, Json

from t2spo_ray.types import Message, ToolSchema


class _TextPart(BaseModel):
    type: Literal["text", "input_text", "output_text"]
    text: str


class _Function(BaseModel):
    name: str
    arguments: dict[str, Any] | Json[dict[str, Any]] = {}


class _Call(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class ChatMessage(BaseModel):
    """A message, of text only."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart] | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def for_template(self) -> Message:
        text = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        given = {key: value for key, value in self.model_dump(exclude_none=True).items() if value}
        return given | {"role": "system" if self.role == "developer" else self.role, "content": text or ""}


class Conversation(BaseModel):
    """A row with `messages`, and with the `tools` that they call."""

    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[ToolSchema] | Json[list[ToolSchema]] | None = None

    def for_template(self) -> list[Message]:
        """The messages as chat templates take them."""
        return [message.for_template() for message in self.messages]
