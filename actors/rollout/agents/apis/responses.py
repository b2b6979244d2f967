"""OpenAI's Responses API. A response and its items can be referred to until their episode ends."""

import json
import time
from collections.abc import Iterator

from openai.types.responses import Response

from actors.rollout.agents.api import Completion, Json, Stored, schema_of

TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
"""The policy sees a custom tool, which takes free text, as a function with these parameters."""


def read(body: Json, stored: Stored) -> Json:
    messages: list[Json] = [{"role": "system", "content": body.get("instructions")}]
    for item in _items(body, stored):
        last = messages[-1]
        match item.get("type") or "message":
            case "reasoning":
                thought = "".join(part["text"] for part in item.get("content") or ())
                messages.append({"role": "assistant", "reasoning_content": thought})
            case "message" if item["role"] == last["role"] == "assistant" and "content" not in last:
                last["content"] = item["content"]  # beside its reasoning or its calls, so that their results come next
            case "message":
                messages.append({"role": item["role"], "content": item["content"]})
            case "function_call" | "custom_tool_call" as kind:
                if last["role"] != "assistant":
                    messages.append({"role": "assistant"})
                function = item if kind == "function_call" else item | {"arguments": {"input": item["input"]}}
                messages[-1].setdefault("tool_calls", []).append({"id": item["call_id"], "function": function})
            case "function_call_output" | "custom_tool_call_output":
                messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
            case other:
                raise ValueError(f"an input item of type {other} is not served")
    choice = body.get("tool_choice")
    return body | {
        "messages": messages if body.get("instructions") else messages[1:],
        "tools": [*map(_as_function, body.get("tools") or ())],
        "tool_choice": _as_function(choice) if isinstance(choice, dict) else choice,
        "json_schema": schema_of((body.get("text") or {}).get("format")),
        "max_tokens": body.get("max_output_tokens"),
    }


def _as_function(tool: Json) -> Json:
    """A tool or a choice of one, in the chat API's form. A custom tool's grammar is shown, and not enforced."""
    if tool["type"] == "custom":
        words = [tool.get("description"), (tool.get("format") or {}).get("definition")]
        tool = tool | {"type": "function", "parameters": TEXT_INPUT, "description": "\n".join(filter(None, words))}
    elif tool["type"] not in ("function", "allowed_tools"):
        raise ValueError(f"a tool of type {tool['type']} is not served")
    return tool | {"function": tool}


def answer(completion: Completion, body: Json, stored: Stored) -> Json:
    reply = completion.reply
    is_cut = completion.finish_reason == "length"
    status = "incomplete" if is_cut else "completed"
    items: list[Json] = []
    if reply.reasoning:
        part = {"type": "reasoning_text", "text": reply.reasoning}
        items.append({"type": "reasoning", "id": f"rs_{completion.id}", "summary": [], "content": [part]})
    if reply.content or not reply.calls:
        text = {"type": "output_text", "text": reply.content, "annotations": []}
        items.append({"type": "message", "id": f"msg_{completion.id}", "role": "assistant", "content": [text]})
    custom = [tool["name"] for tool in body.get("tools") or () if tool["type"] == "custom"]
    for id, call in completion.calls.items():
        made = {"type": "function_call", "arguments": json.dumps(call.arguments)}
        if call.name in custom:
            text_input = call.arguments.get("input")
            made = {
                "type": "custom_tool_call",
                "input": text_input if isinstance(text_input, str) else made["arguments"],
            }
        items.append({"id": f"fc_{id}", "call_id": id, "name": call.name, **made})
    stored.update({item["id"]: [item] for item in items})
    stored[f"resp_{completion.id}"] = _items(body, stored) + items
    return Response(
        id=f"resp_{completion.id}",
        object="response",
        created_at=int(time.time()),
        model=completion.model,
        status=status,
        incomplete_details={"reason": "max_output_tokens"} if is_cut else None,
        output=[item | {"status": status} for item in items],
        tools=[],
        tool_choice=body.get("tool_choice") or "auto",
        parallel_tool_calls=True,
        usage={
            "input_tokens": completion.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": completion.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": completion.prompt_tokens + completion.completion_tokens,
        },
    ).to_dict()


def events(answer: Json, body: Json) -> Iterator[Json | str]:
    for number, (kind, fields) in enumerate(_changes(answer)):
        yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def _changes(answer: Json) -> Iterator[tuple[str, Json]]:
    yield "created", {"response": answer | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(answer["output"]):
        at = {"output_index": index, "item_id": item["id"]}
        if field := {"function_call": "arguments", "custom_tool_call": "input"}.get(item["type"]):
            yield "output_item.added", at | {"item": item | {field: ""}}
            yield f"{item['type']}_{field}.delta", at | {"delta": item[field]}
            yield f"{item['type']}_{field}.done", at | {field: item[field], "name": item["name"]}
        else:
            (part,) = item["content"]
            yield "output_item.added", at | {"item": item | {"content": []}}
            at |= {"content_index": 0, "logprobs": []}
            yield "content_part.added", at | {"part": part | {"text": ""}}
            yield f"{part['type']}.delta", at | {"delta": part["text"]}
            yield f"{part['type']}.done", at | {"text": part["text"]}
            yield "content_part.done", at | {"part": part}
        yield "output_item.done", at | {"item": item}
    yield answer["status"], {"response": answer}


def _items(body: Json, stored: Stored) -> list[Json]:
    """The conversation so far, with what it refers to in place."""
    earlier = body.get("previous_response_id")
    items = [*stored[earlier]] if earlier else []
    given = body["input"]
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        is_reference = item.get("type") == "item_reference" or not (item.get("type") or item.get("role"))
        items += stored[item["id"]] if is_reference else [item]
    return items
