"""OpenAI's chat API."""

import json
import time
from collections.abc import Iterator

from openai.types.chat import ChatCompletion

from actors.rollout.agents.api import Completion, Json, Stored, schema_of


def read(body: Json, stored: Stored) -> Json:
    stop = body.get("stop") or []
    return body | {
        "json_schema": schema_of(body.get("response_format")),
        "stop": [stop] if isinstance(stop, str) else stop,
        "max_tokens": body.get("max_completion_tokens") or body.get("max_tokens"),
    }


def answer(completion: Completion, body: Json, stored: Stored) -> Json:
    reply = completion.reply
    message: Json = {"role": "assistant", "content": reply.content}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        message["content"] = reply.content or None
        message["tool_calls"] = [
            {"id": id, "type": "function", "function": {"name": call.name, "arguments": json.dumps(call.arguments)}}
            for id, call in completion.calls.items()
        ]
    return ChatCompletion(
        id=f"chatcmpl-{completion.id}",
        object="chat.completion",
        created=int(time.time()),
        model=completion.model,
        choices=[{"index": 0, "message": message, "logprobs": None, "finish_reason": completion.finish_reason}],
        usage={
            "prompt_tokens": completion.prompt_tokens,
            "completion_tokens": completion.completion_tokens,
            "total_tokens": completion.prompt_tokens + completion.completion_tokens,
        },
    ).to_dict()


def events(answer: Json, body: Json) -> Iterator[Json | str]:
    head = answer | {"object": "chat.completion.chunk", "usage": None}
    (choice,) = answer["choices"]
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        call["index"] = index
    yield head | {"choices": [{"index": 0, "delta": choice["message"], "finish_reason": None}]}
    yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if (body.get("stream_options") or {}).get("include_usage"):
        yield head | {"choices": [], "usage": answer["usage"]}
    yield "[DONE]"
