"""Anthropic's Messages API. A thread, which its SDK's tool runner starts by default, lasts until its episode ends."""

import json
from collections.abc import Iterator

from anthropic.types import Message

from actors.rollout.agents.api import Completion, Json, Stored, schema_of

STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}
CHOICES = {"auto": "auto", "none": "none", "any": "required"}


def read(body: Json, stored: Stored) -> Json:
    body = _with_thread(body, stored)
    messages = [{"role": "system", "content": body["system"]}] if body.get("system") else []
    for message in body["messages"]:
        messages += [message] if isinstance(message["content"], str) else _from_blocks(message)
    if messages and messages[-1]["role"] == "assistant":
        raise ValueError("a prefilled reply is not served. End with a user's message")
    if hosted := [tool for tool in body.get("tools") or () if "input_schema" not in tool]:
        raise ValueError(f"a tool of type {hosted[0].get('type')} is not served. Give it an input_schema")
    choice = body.get("tool_choice") or {"type": "auto"}
    return {
        "messages": messages,
        "tools": [
            {"type": "function", "function": tool | {"parameters": tool["input_schema"]}}
            for tool in body.get("tools") or ()
        ],
        "tool_choice": CHOICES.get(choice["type"], {"type": "function", "function": choice}),
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
        "json_schema": schema_of(body.get("output_format") or (body.get("output_config") or {}).get("format")),
        "stop": body.get("stop_sequences") or [],
        "max_tokens": body.get("max_tokens"),
    }


def _with_thread(body: Json, stored: Stored) -> Json:
    """The request, with what it leaves out if it continues a thread."""
    earlier = (body.get("thread") or {}).get("previous_message_id")
    if not earlier:
        return body
    held, reply = stored[earlier]
    messages = [*held["messages"], reply, *body["messages"]]
    return {"system": held.get("system"), "tools": held.get("tools")} | body | {"messages": messages}


def _from_blocks(given: Json) -> Iterator[Json]:
    """A message's tool results, and then the rest of it."""
    message = {"role": given["role"], "content": [], "tool_calls": []}
    for block in given["content"]:
        match block["type"]:
            case "tool_result":
                yield block | {"role": "tool", "tool_call_id": block["tool_use_id"]}
            case "tool_use":
                message["tool_calls"].append({"id": block["id"], "function": block | {"arguments": block["input"]}})
            case "thinking":
                message["reasoning_content"] = message.get("reasoning_content", "") + block["thinking"]
            case _:
                message["content"].append(block)
    if message["content"] or message["role"] == "assistant":
        yield message


def answer(completion: Completion, body: Json, stored: Stored) -> Json:
    reply = completion.reply
    blocks: list[Json] = []
    if reply.reasoning:
        blocks.append({"type": "thinking", "thinking": reply.reasoning, "signature": ""})
    if reply.content or not reply.calls:
        blocks.append({"type": "text", "text": reply.content})
    for id, call in completion.calls.items():
        blocks.append({"type": "tool_use", "id": id, "name": call.name, "input": call.arguments})
    stored[f"msg_{completion.id}"] = [_with_thread(body, stored), {"role": "assistant", "content": blocks}]
    stop_string = None if reply.calls else completion.stop_string
    return Message(
        id=f"msg_{completion.id}",
        type="message",
        role="assistant",
        model=completion.model,
        content=blocks,
        stop_reason="stop_sequence" if stop_string else STOP_REASONS[completion.finish_reason],
        stop_sequence=stop_string,
        usage={"input_tokens": completion.prompt_tokens, "output_tokens": completion.completion_tokens},
    ).to_dict()


def events(answer: Json, body: Json) -> Iterator[Json | str]:
    ending = {name: answer[name] for name in ("stop_reason", "stop_sequence")}
    yield {"type": "message_start", "message": answer | {"content": []} | dict.fromkeys(ending)}
    for index, block in enumerate(answer["content"]):
        kind = block["type"]
        if kind == "tool_use":
            empty = block | {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        else:
            empty = block | {kind: ""}
            delta = {"type": f"{kind}_delta", kind: block[kind]}
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": answer["usage"]}
    yield {"type": "message_stop"}
