from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from envs import Tool
from t2spo_ray.modeling.chat import Chat, TemplateRefusal
from t2spo_ray.modeling.messages import MessageEncoder, calling
from t2spo_ray.modeling.tool_calls import ToolCallParser
from t2spo_ray.types import ToolCall
from tests.chats import call, chat, has, real_chat, spelled, written_reply

CHAT = chat()
FORGETFUL = """
{%- for message in messages %}
    {%- set later = messages[loop.index:] | selectattr("role", "==", "user") | list %}
    {%- set content = message.content %}
    {%- if message.role == "assistant" and "</think>" in content %}
        {%- set thought, content = content.split("</think>")[0].split("<think>")[-1], content.split("</think>")[-1] %}
        {%- set content = content if later else "<think>\\n" + thought + "\\n</think>\\n\\n" + content %}
    {%- endif %}
    {{- "<|im_start|>" + message.role + "\\n" + content + eos_token }}
{%- endfor %}
{{- "<|im_start|>assistant\\n" + opening | default("") }}"""
"""As Qwen3's does, it drops the reasoning before the last message of a user, and spaces the rest its own way."""
PIECES = st.lists(st.sampled_from(["hello", " there", "<|end|>", "<|im_start|>", "\n", "é", "{{ x }}", "</think>"]))
TEXT = PIECES.map("".join)


def add(a: int, b: int = 1) -> int:
    """Add."""


TOOLS = [Tool.of(add).schema]


def user(text):
    return {"role": "user", "content": text}


def sampled(ids):
    return {"role": "assistant", "content": "ignored", "ids": np.array(ids, np.int32)}


@given(st.lists(st.tuples(TEXT, st.lists(st.integers(0, len(CHAT.tokenizer) - 1), max_size=8)), min_size=1, max_size=4))
def test_a_later_prompt_goes_on_from_the_very_ids_that_were_sampled(turns):
    encoder, messages = MessageEncoder(CHAT), [{"role": "system", "content": "hello"}, user("hello")]
    for text, ids in turns:
        before = encoder.encode(messages, TOOLS).ids.tolist()
        messages += [sampled([*ids, CHAT.tokenizer.eos_token_id]), user(text)]
        assert encoder.encode(messages, TOOLS).ids[: len(before) + len(ids)].tolist() == before + ids


@given(TEXT, TEXT)
def test_text_from_outside_is_what_the_template_shows_and_holds_no_control_token(asked, result):
    messages = [user(asked), {"role": "assistant", "content": asked}, {"role": "tool", "content": result}]
    ids = MessageEncoder(CHAT).encode(messages).ids.tolist()
    assert CHAT.tokenizer.decode(ids) == CHAT.render(messages)
    assert [ids.count(each) for each in CHAT.tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|end|>"])] == [4, 3]


@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_a_template_that_drops_old_reasoning_gets_its_way_and_the_answer_keeps_its_ids(opening):
    words = chat(FORGETFUL, opening=opening)
    encoder, ids = MessageEncoder(words), spelled(words, f"{'' if opening else '<think>'}sum</think> \n hello there")
    first = encoder.encode([{"role": "system", "content": "s"}, user("what")]).ids.tolist()
    messages = [{"role": "system", "content": "s"}, user("what"), sampled(ids)]
    kept = encoder.encode([*messages, {"role": "tool", "content": "3"}]).ids.tolist()
    assert kept[: len(first) + len(ids)] == first + ids
    dropped = encoder.encode([*messages, user("and?")]).ids
    assert "assistant\nhello there<|end|>" in words.tokenizer.decode(dropped)
    assert has(dropped, spelled(words, "hello there"))
    assert "sum" not in words.tokenizer.decode(dropped)


def test_a_template_that_cannot_show_the_chat_is_refused_by_name():
    with pytest.raises(TemplateRefusal, match="leaves tools out"):
        MessageEncoder(chat(FORGETFUL)).encode([user("hello")], TOOLS)
    with pytest.raises(TemplateRefusal, match="no system"):
        MessageEncoder(chat("{{ raise_exception('no system') }}")).encode([user("a"), user("b")])
    bare = Chat(chat().tokenizer)
    bare.tokenizer.chat_template = None
    with pytest.raises(TemplateRefusal, match="has no chat template"):
        MessageEncoder(bare).encode([user("a"), user("b")])
    with pytest.raises(TemplateRefusal, match="cannot read the tool calls"):
        ToolCallParser(chat(FORGETFUL)).parse("hello", TOOLS)


def test_the_call_that_a_template_writes_is_the_one_that_is_read():
    made = ToolCall("add", {"a": 1, "b": 2})
    written = written_reply(CHAT, calling(made))
    assert written == call("add", '{"a": 1, "b": 2}')
    parsed = ToolCallParser(CHAT).parse(f"<think>{call('no', '{}')}</think>So. {written}\n{written}", TOOLS)
    assert (parsed.content, parsed.calls, parsed.error) == ("So.", (made, made), "")


BITS = [
    "<tool_call>",
    "</tool_call>",
    "<think>",
    '{"name": ',
    '"add"',
    ', "arguments": ',
    "{}",
    "[",
    "}",
    "1",
    '"\\ud800"',
]


@given(st.lists(st.sampled_from(BITS)).map("".join) | st.sampled_from([call("add", "[1]"), call("\\ud800", "{}")]))
def test_any_reply_is_read_as_calls_or_text_or_an_error(text):
    parsed = ToolCallParser(CHAT).parse(text, TOOLS)
    assert all(str(each).encode() and isinstance(each.arguments, dict) for each in parsed.calls)
    assert not parsed.error or (parsed.content == text and not parsed.calls)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "llama3_1"])
def test_a_call_that_is_cut_off_anywhere_is_not_made_and_its_text_is_kept(name):
    words = real_chat(name)
    written = written_reply(words, calling(ToolCall("add", {"a": 1, "b": "</tool_call>"}))).strip()
    for end in range(1, len(written)):
        parsed = ToolCallParser(words).parse(written[:end], TOOLS, is_cut=True)
        assert (parsed.calls, parsed.content.strip()) == ((), written[:end].strip())


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
@pytest.mark.parametrize("last", ["tool", "user"])
def test_with_qwens_real_templates_a_prompt_reads_as_the_template_writes_it(name, last):
    """TRL ships copies of them."""
    if not (trl := find_spec("trl")):
        pytest.skip("TRL is not installed")
    words = chat(Path(trl.origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text())
    written = "<think>\nsum\n</think>\n\n" * (name == "qwen3") + call("add", '{"a": 1}')
    after = {"role": last, "content": "2"}
    ids = MessageEncoder(words).encode([user("what"), sampled(spelled(words, written)), after], TOOLS).ids
    parsed = ToolCallParser(words).parse(written, TOOLS)
    plain = calling(*parsed.calls) | {"reasoning_content": parsed.reasoning}
    assert words.tokenizer.decode(ids) == words.render([user("what"), plain, after], TOOLS)
    assert has(ids, spelled(words, call("add", '{"a": 1}'))[:-1])
