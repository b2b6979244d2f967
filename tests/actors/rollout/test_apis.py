"""The Responses and Messages APIs, forced calls and schemas, as the makers' clients see them."""

import json
from functools import partial

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent

from tests import chats
from tests.chats import call

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
HELLO = [{"role": "user", "content": "hello"}]
CALLS = "<think>sum</think>So." + call("add", '{"a": 1}') + call("add", '{"a": 2}')
OPENAI_TOOLS = [{"type": "function", "name": name, "parameters": SCHEMA} for name in ("add", "sub")]
CHAT_TOOLS = [{"type": "function", "function": tool} for tool in OPENAI_TOOLS]
ANTHROPIC_TOOLS = [{"name": name, "input_schema": SCHEMA} for name in ("add", "sub")]


class Sum(pydantic.BaseModel):
    a: int


@pytest.fixture
def play(tmp_path):
    return partial(chats.play_function, tmp_path)


def connect(maker, endpoint):
    return maker(base_url=endpoint.base_url, api_key=endpoint.api_key)


def goes_on_from(earlier, step):
    seen = [*earlier.prompt, *earlier.reply.ids]
    return step.prompt.tolist()[: len(seen)] == seen


@pytest.mark.parametrize("way", ["previous_response_id", "items", "references"])
def test_a_response_is_continued_from_its_sampled_ids(play, way):
    def agent(endpoint):
        create = partial(connect(openai.OpenAI, endpoint).responses.create, model="any", tools=OPENAI_TOOLS)
        first = create(input="hello", instructions="Be kind.")
        assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
        assert (first.output_text, json.loads(first.output[-1].arguments)) == ("So.", {"a": 2})
        results = [
            {"type": "function_call_output", "call_id": each.call_id, "output": "3"} for each in first.output[2:]
        ]
        references = [{"type": "item_reference", "id": item.id} for item in first.output]
        settings = {
            "previous_response_id": {"previous_response_id": first.id, "input": results},
            "items": {"input": [*HELLO, *first.output, *results]},
            "references": {"input": [*HELLO, *references, *results]},
        }
        second = create(instructions="Be kind.", max_output_tokens=2, **settings[way])
        return (second.output_text, second.incomplete_details.reason) == ("It", "max_output_tokens")

    episode, _ = play(agent, [CALLS, "It is 3."])
    assert episode.success and goes_on_from(*episode.steps) and episode.steps[1].observation == "3\n3"


def test_a_message_is_continued_from_its_sampled_ids(play):
    def agent(endpoint):
        messages = connect(anthropic.Anthropic, endpoint).messages
        create = partial(messages.create, model="any", max_tokens=999, system="Be kind.", tools=ANTHROPIC_TOOLS)
        first = create(messages=HELLO)
        assert [block.type for block in first.content] == ["thinking", "text", "tool_use", "tool_use"]
        assert (first.stop_reason, first.content[-1].input) == ("tool_use", {"a": 2})
        results = [{"type": "tool_result", "tool_use_id": each.id, "content": "3"} for each in first.content[2:]]
        history = [*HELLO, {"role": "assistant", "content": first.content}]
        with pytest.raises(anthropic.BadRequestError, match="prefilled"):
            create(messages=history)
        history.append({"role": "user", "content": [*results, {"type": "text", "text": "And?"}]})
        second = create(messages=history, stop_sequences=[" 3"])
        return (second.content[0].text, second.stop_reason, second.stop_sequence) == ("It is", "stop_sequence", " 3")

    episode, _ = play(agent, [CALLS, "It is 3."])
    assert episode.success and goes_on_from(*episode.steps) and episode.steps[1].observation == "3\n3\nAnd?"


def test_a_thread_keeps_its_system_prompt_its_tools_and_its_messages(play):
    def agent(endpoint):
        create = partial(connect(anthropic.Anthropic, endpoint).beta.messages.create, model="any", max_tokens=999)
        answer = create(messages=HELLO, system="Be kind.", tools=ANTHROPIC_TOOLS, thread={"type": "create"})
        for _ in range(2):
            answer = create(messages=HELLO, thread={"type": "continue", "previous_message_id": answer.id})
        return True

    first, second, third = play(agent, [CALLS, "So."])[0].steps
    assert goes_on_from(first, second) and goes_on_from(second, third)


def test_streams_have_the_makers_events_and_add_up_to_the_whole_answer(play):
    def agent(endpoint):
        responses = connect(openai.OpenAI, endpoint).responses
        settings = {"model": "any", "input": "hello", "tools": OPENAI_TOOLS}
        events = [*responses.create(**settings, stream=True)]
        pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python([event.to_dict() for event in events])
        assert "".join(getattr(event, "delta", "") for event in events) == 'sumSo.{"a": 1}{"a": 2}'
        with responses.stream(**settings) as stream:
            assert stream.get_final_response().output_text == "So."

        messages = connect(anthropic.Anthropic, endpoint).messages
        settings = {"model": "any", "messages": HELLO, "tools": ANTHROPIC_TOOLS, "max_tokens": 999}
        events = [*messages.create(**settings, stream=True)]
        pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python([event.to_dict() for event in events])
        with messages.stream(**settings) as stream:
            added = stream.get_final_message()
        thought, text, *calls = added.content
        assert (thought.thinking, text.text, [each.input for each in calls]) == ("sum", "So.", [{"a": 1}, {"a": 2}])
        return (added.stop_reason, added.usage) == ("tool_use", messages.create(**settings).usage)

    assert play(agent, [CALLS])[0].success


def test_an_overflow_has_the_words_that_clients_look_for(play):
    def agent(endpoint):
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long.*maximum context length"):
            connect(anthropic.Anthropic, endpoint).messages.create(model="any", messages=HELLO * 9, max_tokens=9)
        responses = connect(openai.OpenAI, endpoint).responses
        with pytest.raises(openai.BadRequestError) as error:
            responses.create(model="any", input=HELLO * 9)
        assert error.value.code == "context_length_exceeded"
        return not responses.create(model="any", input=HELLO)

    assert play(agent, ["hi"], "rollout.max_prompt_tokens=40")[0].ending == "failure"


ADD, SUB, JSON = call("add", '{"a": 1}'), call("sub", '{"a": 1}'), '{"a": 1}'
TWO = f"{ADD}\n{SUB}"
REPLIES = [ADD, SUB, TWO, JSON, call("add", '{"a": "x"}'), '{"b": 1}', "hello"]


def chat_api(endpoint, **settings):
    connect(openai.OpenAI, endpoint).chat.completions.create(model="any", messages=HELLO, **settings)


def responses_api(endpoint, **settings):
    connect(openai.OpenAI, endpoint).responses.parse(model="any", input=HELLO, **settings)


def messages_api(endpoint, **settings):
    connect(anthropic.Anthropic, endpoint).messages.parse(model="any", messages=HELLO, max_tokens=99, **settings)


def admitted(words, grammar, texts):
    """The texts that are whole replies in a grammar."""
    import xgrammar

    def fits(text):
        return all(map(xgrammar.GrammarMatcher(grammar.compiled).accept_token, chats.spelled(words, text)))

    return [*filter(fits, texts)]


@pytest.mark.parametrize(
    ("api", "settings", "allowed"),
    [
        (chat_api, {"tools": CHAT_TOOLS, "tool_choice": "required"}, [ADD, SUB, TWO]),
        (chat_api, {"tools": CHAT_TOOLS, "tool_choice": "required", "parallel_tool_calls": False}, [ADD, SUB]),
        (chat_api, {"tools": CHAT_TOOLS, "tool_choice": {"type": "function", "function": {"name": "sub"}}}, [SUB]),
        (chat_api, {"response_format": {"type": "json_object"}}, [JSON, '{"b": 1}']),
        (chat_api, {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, [JSON]),
        (responses_api, {"tools": OPENAI_TOOLS, "tool_choice": {"type": "function", "name": "sub"}}, [SUB]),
        (responses_api, {"tools": OPENAI_TOOLS, "text_format": Sum}, [ADD, SUB, TWO, JSON]),
        (messages_api, {"tools": ANTHROPIC_TOOLS, "tool_choice": {"type": "any"}}, [ADD, SUB, TWO]),
        (messages_api, {"tools": ANTHROPIC_TOOLS, "tool_choice": {"type": "tool", "name": "sub"}}, [SUB]),
        (messages_api, {"output_format": Sum}, [JSON]),
    ],
)
def test_each_way_to_force_a_call_or_a_schema_admits_just_those_replies(play, api, settings, allowed):
    episode, engine = play(lambda endpoint: not api(endpoint, **settings), allowed[:1])
    assert episode.success and len(episode.steps[0].reply.allowed) == len(episode.steps[0].reply.ids)
    assert admitted(engine.chat, engine.requests[0].grammar, REPLIES) == allowed


XML = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
LLAMA = '{"name": "add", "parameters": {"a": 1}}'


@pytest.mark.parametrize(
    ("template", "allowed"),
    [
        ("qwen2_5", [ADD]),
        ("qwen3", [ADD, f"<think>\nhm\n</think>\n\n{ADD}"]),
        ("qwen3_5_think", [f"hm\n</think>\n\n{XML}"]),
        ("qwen3_5_nothink", [XML]),
        ("llama3_1", [LLAMA]),
    ],
)
def test_a_forced_call_is_in_the_models_own_format_and_may_follow_its_reasoning(play, template, allowed):
    def agent(endpoint):
        return not chat_api(endpoint, tools=CHAT_TOOLS, tool_choice="required")

    episode, engine = play(agent, allowed[-1:], "rollout.max_prompt_tokens=4000", words=chats.real_chat(template))
    assert episode.steps[0].action == "add(a=1)"
    others = [each for each in (ADD, XML, LLAMA, "hello") if each not in allowed]
    assert admitted(engine.chat, engine.requests[0].grammar, allowed + others) == allowed
