"""The agent gets what the policy wrote, and the learner trains on what the policy saw and the agent got.

Two sub-agents take turns through the real client. Their replies are drawn from a seed, as reasoning, text and calls
full of the tags that mark these, and each ends by itself, at a stop string or at a limit.
"""

import json
import random
import re
from dataclasses import dataclass

import numpy as np
import openai
import pytest

from t2spo_ray.modeling.chat import TemplateRefusal
from t2spo_ray.modeling.messages import MessageEncoder
from t2spo_ray.modeling.tool_calls import calling
from t2spo_ray.types import ToolCall
from tests import chats

TEMPLATES = ["hermes", "qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_coder", "llama3_1"]
LINE = {"type": "object", "properties": {"line": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "jot", "description": "Keep a line.", "parameters": LINE}}]
STOP = "Result:"
TEXT = ["hello", " there", "\n", "é", '"', "\\", "{", "}", "</tool_call>", "<|im_start|>", " <think>"]
THOUGHT = [*TEXT, STOP, chats.call("jot", "{}")]
ARGUMENT = [
    *TEXT,
    STOP,
    "  ",
    "<tool_call>",
    "</think>",
    "</parameter>.",
    "</function>\n</tool_call>",
    f"</tool_call>{STOP}",
]
CONVERSATIONS, TURNS = 12, 3


@dataclass
class Plan:
    """What the policy will write, and what the agent must then get."""

    written: str
    reasoning: str
    content: str
    calls: list[ToolCall]
    kept: str
    """The part that a later prompt must have as it was sampled."""
    limit: int | None = None


def drawn(rng, pieces):
    return "".join(rng.choices(pieces, k=rng.randint(0, 4)))


def written_call(words, made):
    """As the model's own template writes it."""
    text = words.render([{"role": "user", "content": "?"}, calling(made)], prompt=False)
    return re.search(r'<tool_call>.*</tool_call>|\{"name".*\}', text, re.DOTALL)[0]


def plan(rng, words, name, line):
    """A reply of the sub-agent with this name. Its first call is of `line`, as the other's is."""
    one_call = "<|start_header_id|>" in words.tokenizer.chat_template
    may_reason = "</think>" not in words.reply_opening
    reasoning = (
        f"{name} thinks {drawn(rng, THOUGHT)}." if words.opens_reasoning or (may_reason and rng.random() < 0.7) else ""
    )
    head = "<think>" * (not words.opens_reasoning) + f"\n{reasoning}\n</think>\n\n" if reasoning else ""
    lines = [line, drawn(rng, ARGUMENT)][: rng.randint(0, 1 if one_call else 2)]
    calls = [ToolCall("jot", {"line": each}) for each in lines]
    before = f"So{drawn(rng, TEXT)}." if not calls or rng.random() < 0.3 else ""
    after = f" Then{drawn(rng, TEXT)}." if not (calls and one_call) and rng.random() < 0.3 else ""
    answer = before + "".join(written_call(words, each) for each in calls) + after
    made = Plan(head + answer, reasoning, (before + after).strip(), calls, answer.lstrip())
    ending = rng.random()
    if ending < 0.2 and not (calls and one_call):
        made.written += f" {STOP} made up"
    elif ending < 0.4:
        made.limit = rng.randint(1, len(made.written.encode()))  # a token is a byte
    return made


def check_answer(made, choice):
    message = choice.message
    calls = [ToolCall(each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls or ()]
    got = (getattr(message, "reasoning_content", ""), message.content or "", calls)
    if not made.limit:
        assert got == (made.reasoning, made.content, made.calls)
        assert choice.finish_reason == ("tool_calls" if calls else "stop")
        return
    assert choice.finish_reason == "length" and calls == made.calls[: len(calls)]
    sampled = made.written.encode()[: made.limit].decode(errors="replace")
    assert sampled.count("jot") >= len(calls) and (calls or sampled.strip()[-1:] in "".join(got[:2]) + ">")


@pytest.mark.slow
@pytest.mark.parametrize("template", TEMPLATES)
def test_nothing_is_lost_or_added_between_policy_agent_and_learner(tmp_path, template):
    words = chats.chat() if template == "hermes" else chats.real_chat(template)
    rng, plans, pasts = random.Random(template), [], []

    def agent(endpoint):
        client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        for number in range(CONVERSATIONS):
            histories = {name: [{"role": "user", "content": f"House {number}."}] for name in ("Ann", "Bob")}
            earlier = {name: [] for name in histories}
            for _ in range(TURNS):
                line = drawn(rng, ARGUMENT)
                for name, history in histories.items():
                    plans.append(made := plan(rng, words, name, line))
                    pasts.append((name, [*earlier[name]]))
                    (choice,) = client.chat.completions.create(
                        model="any", messages=history, tools=TOOLS, stop=STOP, max_tokens=made.limit
                    ).choices
                    check_answer(made, choice)
                    fields = {"role", "content", "tool_calls", *["reasoning_content"] * (number % 2)}
                    results = [
                        {"role": "tool", "tool_call_id": each.id, "content": f"Filed {each.id}."}
                        for each in choice.message.tool_calls or ()
                    ]
                    history += [choice.message.model_dump(include=fields), *(results or history[:1])]
                    earlier[name].append((made, [result["content"] for result in results]))
        return True

    settings = ["env.max_steps=999", "rollout.max_prompt_tokens=9999"]
    episode, engine = chats.play_function(tmp_path, agent, lambda _: plans[-1].written, *settings, words=words)
    assert episode.success, episode.error
    for step, request, made, (name, past) in zip(episode.steps, engine.requests, plans, pasts, strict=True):
        assert step.prompt.tolist() == request.prompt.ids.tolist()
        assert step.reply.ids.tolist() == chats.spelled(words, made.written)[: len(step.reply.ids)]
        assert step.reply_cut == bool(made.limit) and (made.limit or not step.malformed)
        shown = words.tokenizer.decode(step.prompt)
        assert {*re.findall(r"(Ann|Bob) thinks", shown)} <= {name}
        for reply, results in past:
            assert all(result in shown for result in results)
            assert reply.limit or chats.has(step.prompt.tolist(), chats.spelled(words, reply.kept)[:-1])


def test_a_stop_string_spares_reasoning_when_there_are_no_tools_too(tmp_path):
    def agent(endpoint):
        client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        answer = client.chat.completions.create(model="any", messages=[{"role": "user", "content": "?"}], stop="\n")
        return answer.choices[0].message.content == "It is 10."

    reply = "<think>\nhm\n</think>\n\nIt is 10.\nMore."
    assert chats.play_function(tmp_path, agent, [reply], words=chats.real_chat("qwen3"))[0].success


def test_a_template_that_shows_a_result_only_beside_its_call_gets_the_call():
    words = chats.real_chat("gemma4")
    words.model_type = "gemma4"
    asked, result = {"role": "user", "content": "what"}, {"role": "tool", "name": "jot", "content": "Filed."}

    def shown(reply):
        sampled = {"role": "assistant", "content": reply, "ids": np.array(chats.spelled(words, reply))}
        return words.tokenizer.decode(MessageEncoder(words).encode([asked, sampled, result], TOOLS).ids)

    made = calling(ToolCall("jot", {"line": "a"}))
    assert shown('<|tool_call>call:jot{line:<|"|>a<|"|>}<tool_call|>') == words.render([asked, made, result], TOOLS)
    assert "Filed." in shown("<|tool_call>call:jot{line<tool_call|>")
    with pytest.raises(TemplateRefusal, match="leaves the results of tools out"):
        MessageEncoder(chats.real_chat("phi3")).encode([asked, {"role": "assistant", "content": "!"}, result])
