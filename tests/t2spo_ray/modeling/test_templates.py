"""A taught reply and an earlier one are exactly the tokens that the policy samples, under real chat templates."""

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from t2spo_ray.modeling.chat import Chat, TemplateRefusal
from t2spo_ray.modeling.messages import MessageEncoder
from t2spo_ray.modeling.schemas import without_references
from t2spo_ray.modeling.tool_calls import ToolCallParser, calling
from t2spo_ray.types import ToolCall
from tests.chats import chat, real_chat, written_reply

ASKED = {"role": "user", "content": "what is the sum"}
ENDS = {
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_5_think": "<|im_end|>",
    "qwen3_5_nothink": "<|im_end|>",
    "qwen3_thinking_2507": "<|im_end|>",
    "nemotron_3_nano": "<|im_end|>",
    "olmo3_think": None,
    "deepseek_r1_distill": "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "glm4_7": "<|user|>",
    "gemma3": "<end_of_turn>",
    "llama3_1": "<|eot_id|>",
    "phi3": "<|end|>",
    "mistral": None,
}
"""By template, the token that ends a turn, if that is not the tokenizer's end of sequence."""
SPACED = (
    "{% for m in messages %}{% if m.role == 'user' %}[ASK] {{ m.content }} [TELL]"
    "{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
)


def with_end(name):
    tokenizer = real_chat(name).tokenizer
    end = ENDS[name] or tokenizer.eos_token
    tokenizer.add_special_tokens({"bos_token": "<s>", "additional_special_tokens": [end]})
    return Chat(tokenizer, [tokenizer.convert_tokens_to_ids(end)]), tokenizer.convert_tokens_to_ids(end)


@pytest.mark.parametrize("name", ENDS)
def test_a_taught_reply_is_read_back_as_its_message_and_ends_the_turn(name):
    words, end = with_end(name)
    encoder = MessageEncoder(words)
    may_reason = words.reasons and "</think>" not in words.reply_opening
    for given, reasoning in [({}, ""), ({"reasoning_content": "Hm."}, "Hm." * may_reason)]:
        message = {"role": "assistant", "content": "White."} | given
        ids = np.array(encoder.encode_reply(message))
        parsed = ToolCallParser(words).parse(words.decode(ids), ())
        assert (parsed.content.strip(), parsed.reasoning, ids[-1]) == ("White.", reasoning, end)
        whole, opening = words.render([ASKED, message], prompt=False), words.render([ASKED])
        if whole.startswith(opening) and reasoning in whole and "</think>" * words.opens_reasoning in whole:
            assert whole.startswith(opening + words.decode(ids))
    if may_reason:  # reasoning that is stored as the policy wrote it, or in both tags
        for content in (words.decode(ids), "<think>Hm.</think>White."):
            assert encoder.encode_reply({"role": "assistant", "content": content}) == ids.tolist()


@pytest.mark.parametrize("name", [name for name in ENDS if name != "qwen3_5_nothink"])
def test_a_conversation_goes_on_from_the_sampled_tokens_unless_the_template_drops_reasoning(name):
    words, _ = with_end(name)
    encoder = MessageEncoder(words)
    message = {"role": "assistant", "content": "White."} | (
        {"reasoning_content": "Hm."} if words.opens_reasoning else {}
    )
    ids = np.array(encoder.encode_reply(message, bare=True), np.int32)
    following = encoder.encode([ASKED, {"role": "assistant", "ids": ids, "content": ""}, ASKED]).ids.tolist()
    if words.opens_reasoning and "Hm." not in words.tokenizer.decode(following):
        assert words.tokenizer.decode(following) == words.render([ASKED, message, ASKED])
    else:
        seen = [
            *encoder.encode([ASKED]).ids,
            *ids[: -1 if name == "olmo3_think" else None],
        ]  # its past turns end otherwise
        assert following[: len(seen)] == seen


def test_no_space_is_added_by_the_template_or_by_a_tokenizer_like_sentencepiece():
    pieces = ["\u2581", "\n", *map(chr, range(33, 127))]
    inner = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    inner.decoder = decoders.Metaspace(prepend_scheme="first")
    words = Chat(PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>", chat_template=SPACED))
    encoder = MessageEncoder(words)
    message = {"role": "assistant", "content": "Knock"}
    ids = encoder.encode_reply(message)
    assert words.tokenizer.convert_ids_to_tokens(ids) == [*"\u2581Knock\u2581", "</s>"]
    following = encoder.encode([ASKED, message | {"ids": np.array(ids)}, ASKED]).ids.tolist()
    assert following == words.tokenizer.encode(words.render([ASKED, message, ASKED]))

    words.tokenizer.chat_template = (
        "{% for m in messages %}>{{ m.content }}\n{% endfor %}{{ '>' * add_generation_prompt }}"
    )
    assert words.tokenizer.convert_ids_to_tokens(MessageEncoder(words).encode_reply(message)) == [*"Knock", "</s>"]


def test_a_control_token_is_taught_where_the_template_writes_it_and_not_where_the_text_spells_it():
    template = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}<|im_start|>{{ c.function.name }}"
    words = chat(template + "{% endfor %}{{ eos_token }}{% endfor %}")
    ids = MessageEncoder(words).encode_reply(calling(ToolCall("add")) | {"content": "<|im_start|>"})
    assert words.decode(np.array(ids)) == "<|im_start|><|im_start|>add"
    assert ids.count(words.tokenizer.convert_tokens_to_ids("<|im_start|>")) == 1
    with pytest.raises(TemplateRefusal, match="leaves tool calls out"):
        MessageEncoder(chat(SPACED)).encode_reply(calling(ToolCall("add")))


SEAT = {"type": "object", "properties": {"row": {"type": "integer"}, "next": {"$ref": "#/$defs/Seat"}}}
BOOKING = {
    "type": "object",
    "properties": {
        "seat": {"anyOf": [{"$ref": "#/$defs/Seat"}, {"type": "null"}]},
        "count": {"allOf": [{"$ref": "#/definitions/Count"}]},
        "code": {"$ref": "#/$defs/Code"},
    },
    "$defs": {"Seat": SEAT, "Code": {"type": "string", "description": "Three digits."}},
    "definitions": {"Count": {"type": "integer"}},
}
TOOLS = [{"type": "function", "function": {"name": "book", "description": "Book.", "parameters": BOOKING}}]


def test_a_parameter_has_the_type_that_its_reference_names():
    words = real_chat("qwen3_coder")
    made = ToolCall("book", {"seat": {"row": 12}, "count": 2, "code": "007"})
    assert ToolCallParser(words).parse(written_reply(words, calling(made)), TOOLS).calls == (made,)
    assert "$defs" not in without_references(TOOLS)[0]["function"]["parameters"]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "gemma4"])
def test_the_policy_is_shown_what_a_reference_names(name):
    words = real_chat(name)
    assert "Three digits." in words.tokenizer.decode(MessageEncoder(words).encode([ASKED], TOOLS).ids)
