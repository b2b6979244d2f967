"""What a client says of calls and results reaches the policy, and only replies that it got are trained on."""

import asyncio
import json
import socket
import threading
from urllib.parse import urlsplit

import anthropic
import openai
import pytest

from actors.rollout.agents.session import Session
from tests import chats
from tests.chats import call, play_function

HELLO = [{"role": "user", "content": "hello"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FUNCTIONS = [{"type": "function", "name": name, "parameters": SCHEMA} for name in ("add", "sub")]
TWO_CALLS = call("add", '{"a": 1}') + call("sub", '{"a": 2}')


def connect(maker, endpoint):
    return maker(base_url=endpoint.base_url, api_key=endpoint.api_key, max_retries=0)


def read(step):
    return chats.chat().tokenizer.decode(step.prompt)


def test_results_follow_the_order_of_their_calls_with_their_parts_and_errors(tmp_path):
    def agent(endpoint):
        client = connect(anthropic.Anthropic, endpoint)
        asked = {"model": "m", "tools": [{"name": name, "input_schema": SCHEMA} for name in ("add", "sub")]}
        counts.append(client.messages.count_tokens(messages=HELLO, **asked).input_tokens)
        add, sub = client.messages.create(messages=HELLO, max_tokens=400, **asked).content
        parts = [{"type": "text", "text": text} for text in ("12", "34", " and 5")]
        results = [
            {"type": "tool_result", "tool_use_id": sub.id, "content": "too small", "is_error": True},
            {"type": "tool_result", "tool_use_id": add.id, "content": parts},
        ]
        history = [*HELLO, {"role": "assistant", "content": [add, sub]}, {"role": "user", "content": results}]
        client.messages.create(messages=history, max_tokens=400, **asked)
        return False

    counts = []
    played, _ = play_function(tmp_path, agent, [TWO_CALLS, "hello"])
    assert counts == [len(played.steps[0].prompt)] and len(played.steps) == 2
    assert played.steps[1].observation == "12\n34 and 5\nError: too small"


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tool_takes_text_and_items_can_be_referred_to_by_id_alone(tmp_path, stream):
    def agent(endpoint):
        client = connect(openai.OpenAI, endpoint)
        asked = {"model": "m", "tools": [{"type": "custom", "name": "shell", "description": "Runs it."}]}
        answer = client.responses.create(input=HELLO, stream=stream, **asked)
        (made,) = ([*answer][-1].response if stream else answer).output
        assert (made.type, made.name, made.input) == ("custom_tool_call", "shell", "ls -l")
        result = {"type": "custom_tool_call_output", "call_id": made.call_id, "output": "a.txt"}
        for earlier in (made.to_dict(), {"id": made.id}):
            client.responses.create(input=[*HELLO, earlier, result], **asked)
        return False

    played, _ = play_function(tmp_path, agent, [call("shell", '{"input": "ls -l"}')])
    first, in_full, by_id = played.steps
    assert read(in_full) == read(by_id) and read(by_id).startswith(read(first) + first.text) and "a.txt" in read(by_id)


def test_only_the_allowed_tools_are_offered(tmp_path):
    def agent(endpoint):
        client = connect(openai.OpenAI, endpoint)
        choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "sub"}]}
        client.responses.create(model="m", input=HELLO, tools=FUNCTIONS, tool_choice=choice)
        tools = [{"type": "function", "function": each} for each in FUNCTIONS]
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[1:]}}
        client.chat.completions.create(model="m", messages=HELLO, tools=tools, tool_choice=choice)
        with pytest.raises(openai.BadRequestError, match="web_search is not served"):
            client.responses.create(model="m", input=HELLO, tools=[{"type": "web_search"}])
        return True

    played, _ = play_function(tmp_path, agent)
    assert [('"sub"' in read(step), '"add"' in read(step)) for step in played.steps] == [(True, False)] * 2


@pytest.mark.parametrize("again", ["hello", "what"], ids=["the same question", "another"])
def test_a_reply_that_the_agent_gave_up_on_is_no_step(tmp_path, monkeypatch, again):
    asked, given_up = threading.Event(), threading.Event()
    generate, complete = chats.Scripted.generate, Session.complete

    async def slowly(self, request):
        reply = await generate(self, request)
        asked.set()
        await asyncio.to_thread(given_up.wait, 60)
        return reply

    async def noting(self, *arguments, **options):
        try:
            return await complete(self, *arguments, **options)
        finally:
            given_up.set()

    def agent(endpoint):
        def send(text):
            body = json.dumps({"messages": [{"role": "user", "content": text}]})
            head = f"POST /v1/chat/completions HTTP/1.0\r\nX-Api-Key: {endpoint.api_key}\r\nContent-Length: {len(body)}"
            line = socket.create_connection(("127.0.0.1", urlsplit(endpoint.base_url).port))
            line.sendall(f"{head}\r\n\r\n{body}".encode())
            return line

        with send("hello"):
            asked.wait(60)
        given_up.wait(60)
        with send(again) as line:
            got.append(json.loads(line.makefile().read().partition("\n\n")[2])["choices"][0]["message"]["content"])
        return False

    got = []
    monkeypatch.setattr(chats.Scripted, "generate", slowly)
    monkeypatch.setattr(Session, "complete", noting)
    played, _ = play_function(tmp_path, agent, ["first", "second"], "env.max_steps=1")
    assert [step.text for step in played.steps] == got == ["first" if again == "hello" else "second"]
    assert played.ending == "failure"
