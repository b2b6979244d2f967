"""Conversations as users store them: in OpenAI's `messages` format, or as chat templates take them."""

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, Field, InstanceOf, Json, model_validator

from t2spo_ray.pictures import Picture, pictures_in
from t2spo_ray.text import without_secrets
from t2spo_ray.types import Message, ToolSchema

IMAGE_PARTS = ("image", "image_url", "input_image")


class _TextPart(BaseModel):
    type: Literal["text", "input_text", "output_text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class _ImagePart(BaseModel):
    """An image that is in the message itself. Nothing is fetched or opened, since a request may be anyone's."""

    type: Literal["image", "image_url", "input_image"]
    picture: InstanceOf[Picture]

    @model_validator(mode="before")
    @classmethod
    def _inline(cls, given: dict[str, Any]) -> dict[str, Any]:
        source = image_source(given)
        if not (isinstance(source, Picture) or (isinstance(source, str) and source.startswith("data:"))):
            raise ValueError("an image must be inline, as base64. No URL is fetched, and no path or file id is opened")
        return given | {"picture": source if isinstance(source, Picture) else Picture.of(source)}


def image_source(part: dict[str, Any]) -> Any:
    """What a part of a message or a dataset's cell names as its image, in any of the usual forms. None if nothing."""
    if "data" in part:  # Anthropic's form, and MCP's
        return f"data:;base64,{part['data']}"
    names = ("bytes", "image", "image_url", "source", "path", "url")
    source = next((part[name] for name in names if part.get(name) is not None), None)
    return image_source(source) if isinstance(source, dict) else source


class _Function(BaseModel):
    name: str
    arguments: dict[str, Any] | Json[dict[str, Any]] = {}


class _Call(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class ChatMessage(BaseModel):
    """A message, of text and images."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[_TextPart | _ImagePart, Field(discriminator="type")]] | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking")
    )
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    is_error: bool | None = Field(None, exclude=True)
    """For a tool's result: the call failed."""

    @model_validator(mode="before")
    @classmethod
    def _from_other_forms(cls, given: Any) -> Any:
        """OpenAI's older `function_call` and its role `function`; and a refusal, which stands in for the content."""
        if not isinstance(given, dict):
            return given
        if given.get("function_call") and not given.get("tool_calls"):
            given = given | {"tool_calls": [{"function": given["function_call"]}]}
        if given.get("refusal") and not given.get("content"):
            given = given | {"content": given["refusal"]}
        return given | {"role": "tool"} if given.get("role") == "function" else given

    def for_template(self) -> Message:
        given_parts = (
            self.content if isinstance(self.content, list) else [_TextPart(type="text", text=self.content or "")]
        )
        parts: list[Any] = ["Error: "] * bool(self.is_error)
        for part in given_parts:
            if isinstance(part, _ImagePart):
                parts.append(part.picture)
            elif parts and isinstance(parts[-1], str):
                parts[-1] = _joined([parts[-1], part.text])
            else:
                parts.append(part.text)
        given = {key: value for key, value in self.model_dump(exclude={"content"}, exclude_none=True).items() if value}
        role = "system" if self.role == "developer" else self.role
        words = [part for part in parts if isinstance(part, str)]
        return given | {"role": role, "content": _joined(words)} | ({"parts": parts} if len(words) < len(parts) else {})


class _Stored(ChatMessage):
    weight: Literal[0, 1] | None = Field(None, exclude=True, validation_alias=AliasChoices("weight", "loss", "train"))
    """With 0, a reply is only context for later ones."""


class Conversation(BaseModel):
    """A row with `messages`, and with the `tools` that they call."""

    messages: list[_Stored] = Field(min_length=1)
    tools: list[ToolSchema] | Json[list[ToolSchema]] | None = None
    functions: list[dict[str, Any]] | None = None
    """OpenAI's older form of `tools`."""

    def for_template(self) -> list[Message]:
        """The messages as chat templates take them."""
        return for_template(self.messages)

    @property
    def tool_schemas(self) -> list[ToolSchema]:
        older = [{"type": "function", "function": function} for function in self.functions or ()]
        return without_secrets(self.tools or older)


def for_template(messages: Sequence[ChatMessage]) -> list[Message]:
    """The messages as chat templates take them, without secrets.

    Most templates show no ids. So the results of parallel calls go in the order of the calls, and get their names.
    """
    found: list[Message] = []
    for is_result, run in groupby((each.for_template() for each in messages), lambda each: each["role"] == "tool"):
        if not (is_result and found):
            found += run
            continue
        calls = {call.get("id"): call["function"]["name"] for call in found[-1].get("tool_calls", ()) if call.get("id")}
        for result in sorted(run, key=lambda each: [*calls, each.get("tool_call_id")].index(each.get("tool_call_id"))):
            name = calls.get(result.get("tool_call_id"))
            found.append({"name": name} | result if name else result)
    return without_secrets(found)


def prompt_key(messages: Sequence[Message]) -> str:
    """The words and the pictures of some messages, whatever their spacing."""
    words = " ".join(message["content"] for message in messages).split()
    return " ".join([*words, *(picture.key for picture in pictures_in(messages))])


def _joined(parts: list[str]) -> str:
    """The parts as one text, with a new line where two would otherwise run into one word."""
    text = ""
    for part in parts:
        text += "\n" * bool(text[-1:].strip() and part[:1].strip()) + part
    return text
