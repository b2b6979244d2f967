"""The calls that an agent makes in one episode. Each is a step."""

import asyncio
import hashlib
import json
import math
import re
import secrets
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np

from actors.rollout.agents.api import ApiError, ChatRequest, Completion, Stored
from actors.rollout.agents.history import SampledReplies
from actors.rollout.engines import Request
from actors.rollout.episode import Decision
from actors.rollout.exchanges import Exchange
from actors.rollout.limits import PromptTooLong, require_prompt_fits
from actors.rollout.moves import Move
from actors.rollout.policies import ModelPolicy
from envs import Observation
from envs.conversations import for_template
from t2spo_ray.config import Config
from t2spo_ray.modeling.chat import TemplateRefusal
from t2spo_ray.modeling.grammar import Grammar, calls_format, json_format
from t2spo_ray.pictures import pictures_in
from t2spo_ray.prompt import Prompt
from t2spo_ray.runs.schedule import derive_seed
from t2spo_ray.types import Assignment, Message, Tokens, ToolSchema

STEP_LIMIT = "step_limit_reached"
OVERFLOW = "context_length_exceeded"
"""The codes of the refusals that the policy's own replies lead to. Any other is a fault."""
MAX_ABANDONED = 64
STUCK_REFUSALS = 5
STUCK_SECONDS = 5
"""An agent is given up once it has been refused this often in a row, and for this long."""


@dataclass(frozen=True)
class Call:
    """A request that the policy answered."""

    observation: Observation
    """The text and the images of the messages after the assistant's last."""
    decision: Decision
    completion: Completion


class Session:
    """Answers one episode's requests, and keeps them."""

    def __init__(self, policy: ModelPolicy, config: Config, assignment: Assignment) -> None:
        self._policy = policy
        self._config = config
        self._assignment = assignment
        self._tasks: list[asyncio.Task[Call]] = []
        self._by_body: dict[bytes, asyncio.Task[Call]] = {}
        self._awaited: Counter[asyncio.Task[Call]] = Counter()
        """For each call, the requests that wait for its reply or have got it. One whose client hung up is none."""
        self._texts: dict[str, str] = {}
        self._asked: Counter[str] = Counter()
        self._replies = SampledReplies()
        self._active = time.monotonic()
        self.model = f"policy-{secrets.token_hex(8)}"
        """A name that no other episode has. A client's cache may leave out the key and the URL, but not the model."""
        self.stored: Stored = {}
        self.refused_at: list[float] = []
        """When each request since the last accepted one was refused."""
        self.faults: dict[str, ApiError] = {}
        """By request, the refusals that the policy did not cause, and that the agent has not worked around."""
        self.out_of_steps = False
        self.overflow: PromptTooLong | None = None
        self.failure: BaseException | None = None
        """An error of ours, such as the engine's, which the agent is not to blame for."""

    @property
    def has_called(self) -> bool:
        """Whether any request was accepted."""
        return bool(self._tasks)

    @property
    def is_stuck(self) -> bool:
        """Whether the agent keeps asking for what it cannot get."""
        times = self.refused_at
        return len(times) >= STUCK_REFUSALS and times[-1] - times[0] >= STUCK_SECONDS

    async def complete(self, request: ChatRequest, body: bytes, *, is_retry: bool) -> Completion:
        """The answer to a request. It is cancelled if the client hangs up.

        A client's retry gets the first try's answer, which it never saw, and is no new step.
        """
        body = hashlib.sha256(body).digest()
        task = self._by_body.get(body)
        if not task or (self._awaited[task] and not is_retry):
            task = self._by_body[body] = self._accept(request)
        self._awaited[task] += 1
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            self._awaited[task] -= 1
            raise
        if task.cancelled():
            raise ApiError(401, "invalid_api_key", "this key's episode is over")
        if error := task.exception():
            self.failure = error
            raise ApiError(500, "engine_error", f"the policy failed: {error}")
        return task.result().completion

    def parsed(self, body: bytes) -> Any:
        """A request's JSON. Texts that earlier requests had are shared, since each turn sends all images again."""

        def shared(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {
                key: self._texts.setdefault(value, value) if isinstance(value, str) else value for key, value in pairs
            }

        return json.loads(body, object_pairs_hook=shared)

    def count_tokens(self, request: ChatRequest) -> int:
        """The length of a request's prompt. Counting is no step."""
        try:
            return len(self._prompt(for_template(request.messages), request.tool_schemas))
        except TemplateRefusal as error:
            raise ApiError(400, "invalid_value", str(error)) from None

    def note_refusal(self, error: ApiError, body: bytes) -> None:
        """Remember that a request was refused, since the agent may keep that to itself."""
        self.refused_at.append(time.monotonic())
        request = ""
        with suppress(ValueError, RecursionError):
            request = json.dumps(json.loads(body))
        if error.code not in (STEP_LIMIT, OVERFLOW):
            self.faults[request] = error

    def idle_seconds(self) -> float:
        """For how long the agent has had no call under way; without end if it is stuck."""
        if self.is_stuck:
            return math.inf
        return time.monotonic() - self._active if all(task.done() for task in self._tasks) else 0

    def end(self) -> list[Call]:
        """The calls whose replies the agent got, in their order of arrival. Any that are under way are dropped."""
        answered = [
            task.result() for task in self._tasks if self._awaited[task] and task.done() and not task.exception()
        ]
        for task in self._tasks:
            task.cancel()
        return answered

    def refuse_as_too_long(self, status: int, fault: PromptTooLong) -> ApiError:
        """The answer to a request that does not fit, with the words by which clients know that."""
        self.overflow = fault
        return ApiError(status, OVERFLOW, f"prompt is too long for the maximum context length: {fault}", "messages")

    def _require_steps_left(self) -> None:
        limit = self._config.env.max_steps
        # Calls that the agent gave up are no steps, but it must not go on making them for ever.
        if len(+self._awaited) >= limit or len(self._tasks) >= limit + MAX_ABANDONED:
            self.out_of_steps = True
            raise ApiError(400, STEP_LIMIT, f"this episode has made its env.max_steps={limit} calls")

    def _accept(self, request: ChatRequest) -> asyncio.Task[Call]:
        self._require_steps_left()
        messages = for_template(request.messages)
        tools = request.tool_schemas
        try:
            prompt = self._prompt(messages, tools)
            require_prompt_fits(len(prompt), self._assignment.task, self._config)
            grammar = self._grammar(request, tools)
        except PromptTooLong as fault:
            raise self.refuse_as_too_long(400, fault) from None
        except (TemplateRefusal, RuntimeError, TypeError) as error:  # from xgrammar and the tokenizer
            raise ApiError(400, "invalid_value", str(error)) from None

        # Some clients retry a refused request with fewer parameters. If that works, the refusal no longer counts.
        question = json.dumps(messages[-1]["content"])[1:-1]
        self.faults = {asked: error for asked, error in self.faults.items() if asked and question not in asked}
        self.refused_at.clear()
        # The seed follows the prompt and not the order of arrival, so parallel calls get the same replies every time.
        key = hashlib.blake2b(prompt.key(), digest_size=8).hexdigest()
        self._asked[key] += 1
        seed = derive_seed(self._assignment.seed, key, self._asked[key])
        stop = self._stopper(request.stop, tools)
        sampling = Request(prompt, self._assignment.temperature, seed, None, request.max_tokens, stop, grammar)
        self._tasks.append(asyncio.create_task(self._sample(sampling, messages, tools, request.stop)))
        return self._tasks[-1]

    def _prompt(self, messages: list[Message], tools: list[ToolSchema]) -> Prompt:
        return self._policy.encoder.encode(self._replies.with_ids(messages), tools)

    def _grammar(self, request: ChatRequest, tools: list[ToolSchema]) -> Grammar | None:
        choice = request.tool_choice
        is_forced = choice not in (None, "auto", "none")
        if request.json_schema is None and not is_forced:
            return None
        several = request.parallel_tool_calls is not False
        if choice and not isinstance(choice, str):
            tools = [tool for tool in tools if tool["function"]["name"] == choice.function.name]
            several = False
        answers = [] if is_forced else [json_format(request.json_schema or {})]
        if tools and self._policy.parser.call_format:
            answers.append(calls_format(tools, self._policy.parser.call_format, several=several))
        elif tools or is_forced:
            reason = "tool_choice needs a tool that is among the tools, and a model whose calls docs/models.md lists"
            raise ApiError(400, "invalid_value", reason, "tool_choice")
        return self._policy.grammars.compile(answers)

    async def _sample(
        self, request: Request, messages: list[Message], tools: list[ToolSchema], stop: list[str]
    ) -> Call:
        chat = self._policy.chat
        reply, version = await self._policy.generate(request)
        whole = chat.decode(reply.ids)
        stopped = self._first_stop(whole, stop, tools)
        text = whole[: stopped.start()] if stopped else whole
        is_cut = not stopped and reply.ids[-1] not in chat.stop_ids
        parsed = self._policy.parser.parse(text, tools, is_cut=is_cut)
        reason = "length" if is_cut else "tool_calls" if parsed.calls else "stop"
        stop_string = stopped[0] if stopped else None
        completion = Completion(
            f"{request.seed:x}", self.model, parsed, reason, stop_string, len(request.prompt), len(reply.ids)
        )
        self._replies.add(messages, completion, self._ids_before_stop(reply.ids, text) if stopped else reply.ids)
        return self._call(messages, tools, completion, whole, request.prompt, reply, version)

    def _call(
        self, messages: list[Message], tools: list[ToolSchema], completion: Completion, text: str, *sampled: Any
    ) -> Call:
        """The record of an answered request. `sampled` are its `Decision`'s prompt, reply and version."""
        parsed = completion.reply
        unknown = {call.name for call in parsed.calls} - {tool["function"]["name"] for tool in tools}
        action = Move.calling(*parsed.calls).action or parsed.content
        move = Move(action, malformed=bool(parsed.error or unknown or not action.strip()))
        latest = [*takewhile(lambda message: message["role"] in ("user", "tool"), reversed(messages))][::-1]
        seen = Observation("\n".join(message["content"] for message in latest), images=pictures_in(latest))
        self._active = time.monotonic()
        decision = Decision(move, {"role": "assistant", "content": text}, *sampled)
        is_cut = completion.finish_reason == "length"
        decision = replace(decision, reply_cut=is_cut, exchange=Exchange(messages, tools, parsed))
        return Call(seen, decision, completion)

    def _stopper(self, stop: list[str], tools: list[ToolSchema]) -> Callable[[list[int]], bool] | None:
        def has_stopped(ids: list[int]) -> bool:
            tail = decode(ids[-longest - 1 :])  # a token is at least one byte
            return any(each in tail for each in stop) and bool(self._first_stop(decode(ids), stop, tools))

        decode = self._policy.chat.tokenizer.decode
        longest = max((len(each.encode()) for each in stop), default=0)
        return has_stopped if stop else None

    def _first_stop(self, text: str, stop: list[str], tools: list[ToolSchema]) -> re.Match[str] | None:
        """The first stop string in a reply's content. One in its reasoning or in a tool call is not meant."""
        for match in re.finditer("|".join(map(re.escape, stop)), text) if stop else ():
            if self._policy.parser.ends_in_content(text[: match.start()], tools):
                return match
        return None

    def _ids_before_stop(self, ids: Tokens, text: str) -> Tokens:
        """The sampled ids that spell this text. Only a token that the stop string cut in two is encoded again."""
        chat = self._policy.chat
        end = len(ids)
        while not text.startswith(kept := chat.decode(ids[:end])):
            end -= 1
        return np.array([*ids[:end], *chat.encode_text(text.removeprefix(kept))], np.int32)
