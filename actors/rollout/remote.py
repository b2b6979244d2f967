"""A model behind OpenAI's chat API, as a `Policy`. Its steps have no tokens, so they cannot be trained on."""

import json
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from actors.rollout.agents.api import Completion
from actors.rollout.env_calls import EnvCrash
from actors.rollout.episode import Decision, Situation
from actors.rollout.exchanges import Exchange, api_content
from actors.rollout.limits import PromptTooLong
from actors.rollout.outages import outage_wait
from actors.rollout.policies import read_move
from t2spo_ray.config import Config
from t2spo_ray.errors import ModelError
from t2spo_ray.modeling.tool_calls import ParsedReply
from t2spo_ray.text import without_secrets
from t2spo_ray.types import Message, ToolCall, ToolSchema

TOO_LONG = re.compile(r"context[ _](length|window|size)|prompt is too long", re.IGNORECASE)
REMEDIES = {
    400: "If it names tools, start vLLM with --enable-auto-tool-choice and --tool-call-parser. The request's "
    "temperature is eval.temperature, and its limit on tokens rollout.max_reply_tokens",
    **dict.fromkeys((401, 403), "Set OPENAI_API_KEY to a key of that server's"),
    404: "Give the model's name as the server lists it, and a --url that ends before /chat/completions, often in /v1",
}


class RemotePolicy:
    """`model.name` at a URL. The client retries each request `rollout.retries` times."""

    def __init__(self, url: str, config: Config) -> None:
        import openai  # which takes most of a second, and most runs do not need it

        key = os.environ.get("OPENAI_API_KEY", "").strip() or "none"  # a server of one's own needs none
        limits = {"max_retries": config.rollout.retries, "timeout": config.rollout.hang_seconds}
        self.client = openai.AsyncOpenAI(base_url=url, api_key=key, **limits)
        self._config = config
        self._has_answered = False

    async def __call__(self, situation: Situation) -> Decision:
        answer = await self.complete(situation.messages, situation.tools)
        reply = answer.reply
        if situation.config.env.reply == "tags" and reply.reasoning:  # which the server took out of its tags
            reply = ParsedReply(f"<think>{reply.reasoning}</think>{reply.content}")
        exchange = Exchange(situation.messages, situation.tools, reply)
        move = read_move(exchange.message["content"], reply, situation, opened=False)
        return Decision(move, exchange.message, reply_cut=answer.finish_reason == "length", exchange=exchange)

    async def complete(self, messages: Sequence[Message], tools: Sequence[ToolSchema], **options: Any) -> Completion:
        """The model's answer. `options` are more parameters of the request.

        It has no seed: some servers refuse one, and vLLM's on a CPU crashes on one with a long prompt.
        """
        config = self._config
        given = {"tools": [*tools] or None, "max_completion_tokens": config.rollout.max_reply_tokens} | options
        if config.env.template_args:
            given["extra_body"] = {"chat_template_kwargs": config.env.template_args}
        with self._explaining():
            answer = await self.client.chat.completions.create(
                model=config.model.name,
                messages=[*_for_api(messages)],
                temperature=config.eval.temperature,
                **{name: value for name, value in given.items() if value is not None},
            )
        if not getattr(answer, "choices", None):
            raise ModelError(f"--url: {self.client.base_url} gave no chat completion, but {answer!r:.200}")
        self._has_answered = True
        choice = answer.choices[0]
        tokens = (answer.usage.prompt_tokens, answer.usage.completion_tokens) if answer.usage else (0, 0)
        reply = _parsed(without_secrets(choice.message.to_dict()))
        return Completion(secrets.token_hex(8), config.model.name, reply, choice.finish_reason, None, *tokens)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """A context that tells a prompt that is too long from an outage, and both from a wrong setting."""
        import openai

        try:
            yield
        except openai.APIError as error:
            status = getattr(error, "status_code", 0)
            fault = f"{self.client.base_url} {'answered' if status else 'did not answer'}: {error}"
            if status in (400, 413) and TOO_LONG.search(str(error)):
                raise PromptTooLong(f"{fault}. Give it a longer context, or lower rollout.max_reply_tokens") from None
            if status in REMEDIES or not (status or self._has_answered):
                remedy = REMEDIES.get(status, "Check that the server has started, and that the URL is right")
                raise ModelError(f"--url: {fault}\n{remedy}") from None
            outage = EnvCrash(f"the model's server failing: {fault}")
            outage.retry_after = outage_wait(error)
            raise outage from None


def _parsed(message: dict[str, Any]) -> ParsedReply:
    content = message.get("content") or message.get("refusal") or ""
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    try:
        calls = tuple(ToolCall(each["name"], {**json.loads(each["arguments"] or "{}")}) for each in functions)
    except (ValueError, TypeError):
        return ParsedReply(content + json.dumps(functions), error="a tool call's arguments must be a JSON object")
    return ParsedReply(content, message.get("reasoning") or message.get("reasoning_content") or "", calls)


def _for_api(messages: Sequence[Message]) -> Iterator[Message]:
    """The messages with an id for each call and its result. The result of no call is a user's text."""
    waiting: list[str] = []
    for number, message in enumerate(messages):
        sent = {"role": message["role"], "content": api_content(message)}
        if calls := message.get("tool_calls"):
            waiting = [f"c{number:05d}{at:03d}" for at in range(len(calls))]  # Mistral's API takes 9 letters or digits
            functions = (call["function"] | {"arguments": json.dumps(call["function"]["arguments"])} for call in calls)
            sent["tool_calls"] = [
                {"id": id, "type": "function", "function": each} for id, each in zip(waiting, functions, strict=True)
            ]
        elif message["role"] == "tool":
            sent |= {"tool_call_id": waiting.pop(0)} if waiting else {"role": "user"}
        yield sent
