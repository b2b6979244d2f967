"""The calls that an agent makes in one episode. Each is a step."""

import asyncio
import hashlib
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from actors.rollout.agents.api import ApiError, ChatMessage, ChatRequest, Completion
from actors.rollout.engines import Request
from actors.rollout.episode import Decision
from actors.rollout.limits import PromptTooLong, require_prompt_fits
from actors.rollout.moves import Move
from actors.rollout.policies import ModelPolicy
from t2spo_ray.config import Config
from t2spo_ray.modeling.chat import TemplateRefusal
from t2spo_ray.modeling.tool_calls import ParsedReply
from t2spo_ray.runs.schedule import derive_seed
from t2spo_ray.types import Assignment, Message, Tokens, ToolCall


@dataclass(frozen=True)
class Call:
    """A request that the policy answered."""

    observation: str
    """The text of the messages after the assistant's last."""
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
        self._asked: Counter[str] = Counter()
        self._sampled: dict[Hashable, Tokens] = {}
        """The ids of each reply, by what an agent sends back of it: with its place in the messages, and without."""
        self._active = time.monotonic()
        self.out_of_steps = False
        self.overflow: PromptTooLong | None = None
        self.failure: BaseException | None = None
        """An error of ours, such as the engine's, which the agent is not to blame for."""

    async def complete(self, request: ChatRequest, body: bytes, *, is_retry: bool) -> Completion:
        """The answer to a request. A client's retry gets the first try's, which it never saw, and is no new step."""
        if not (is_retry and body in self._by_body):
            limit = self._config.env.max_steps
            if len(self._tasks) >= limit:
                self.out_of_steps = True
                raise ApiError(400, "step_limit_reached", f"this episode has made its env.max_steps={limit} calls")
            prompt = self._prompt(request)
            # By prompt and not by order of arrival, so that calls in parallel get the same replies in every run.
            key = state_key(prompt)
            self._asked[key] += 1
            seed = derive_seed(self._assignment.seed, key, self._asked[key])
            self._by_body[body] = task = asyncio.create_task(self._sample(request, prompt, seed))
            self._tasks.append(task)
        task = self._by_body[body]
        await asyncio.wait([task])
        if task.cancelled():
            raise ApiError(401, "invalid_api_key", "this key's episode is over")
        if error := task.exception():
            self.failure = error
            raise ApiError(500, "engine_error", f"the policy failed: {error}")
        return task.result().completion

    def idle_seconds(self) -> float:
        """For how long the agent has had no call under way."""
        return time.monotonic() - self._active if all(task.done() for task in self._tasks) else 0

    def end(self) -> list[Call]:
        """Drop the calls that are under way, and return the others in their order of arrival."""
        answered = [task.result() for task in self._tasks if task.done() and not task.exception()]
        for task in self._tasks:
            task.cancel()
        return answered

    def refuse_as_too_long(self, status: int, fault: PromptTooLong) -> ApiError:
        """The answer to a request that does not fit."""
        self.overflow = fault
        return ApiError(status, "context_length_exceeded", str(fault), "messages")

    def _prompt(self, request: ChatRequest) -> Tokens:
        messages = [self._with_ids(place, message) for place, message in enumerate(request.messages)]
        try:
            prompt = self._policy.encoder.encode(messages, request.tool_schemas)
            require_prompt_fits(len(prompt), self._assignment.task, self._config)
        except PromptTooLong as fault:
            raise self.refuse_as_too_long(400, fault) from None
        except TemplateRefusal as error:
            raise ApiError(400, "invalid_value", str(error), "messages") from None
        return prompt

    def _with_ids(self, place: int, message: ChatMessage) -> Message:
        """The message for the template. A reply of this episode that the agent left as it was gets its ids."""
        if message.role == "assistant":
            for key in _keys(place, message.text, message.calls):
                if key in self._sampled:
                    return message.for_template() | {"ids": self._sampled[key]}
        return message.for_template()

    async def _sample(self, request: ChatRequest, prompt: Tokens, seed: int) -> Call:
        chat = self._policy.chat
        tools = request.tool_schemas
        limit = request.max_completion_tokens or request.max_tokens
        stop = self._stopper(request.stop)
        reply, version = await self._policy.generate(
            Request(prompt, self._assignment.temperature, seed, None, limit, stop)
        )
        whole = chat.decode(reply.ids)
        text = whole[: min((whole.index(each) for each in request.stop if each in whole), default=None)]
        parsed = self._policy.parser.parse(text, tools) if tools else ParsedReply(text)
        for key in _keys(len(request.messages), parsed.content, parsed.calls):
            self._sampled[key] = reply.ids if text == whole else self._ids_before_stop(reply.ids, text)

        ended = text != whole or reply.ids[-1] in chat.stop_ids
        reason = "tool_calls" if parsed.calls else "stop" if ended else "length"
        unknown = {call.name for call in parsed.calls} - {tool["function"]["name"] for tool in tools}
        action = Move.calling(*parsed.calls).action or parsed.content
        move = Move(action, malformed=bool(parsed.error or unknown or not action.strip()))
        latest = [*takewhile(lambda message: message.role in ("user", "tool"), reversed(request.messages))][::-1]
        completion = Completion(f"{seed:x}", parsed, reason, len(prompt), len(reply.ids))
        self._active = time.monotonic()
        decision = Decision(move, {"role": "assistant", "content": whole}, prompt, reply, version, reply_cut=not ended)
        return Call("\n".join(message.text for message in latest), decision, completion)

    def _stopper(self, stop: list[str]) -> Callable[[list[int]], bool] | None:
        def has_stopped(ids: list[int]) -> bool:
            tail = self._policy.chat.tokenizer.decode(ids[-longest - 1 :])  # a token is at least one byte
            return any(each in tail for each in stop)

        longest = max((len(each.encode()) for each in stop), default=0)
        return has_stopped if stop else None

    def _ids_before_stop(self, ids: Tokens, text: str) -> Tokens:
        """The sampled ids that spell this text. Only a token that the stop string cut in two is encoded again."""
        chat = self._policy.chat
        end = len(ids)
        while not text.startswith(kept := chat.decode(ids[:end])):
            end -= 1
        return np.array([*ids[:end], *chat.encode_text(text.removeprefix(kept))], np.int32)


def state_key(prompt: Tokens) -> str:
    """The identity of the state that a prompt shows. Nothing else is known of an agent's world."""
    return hashlib.blake2b(prompt.tobytes(), digest_size=8).hexdigest()


def _keys(place: int, content: str, calls: Sequence[ToolCall]) -> list[Hashable]:
    said = content.strip(), *map(str, calls)
    return [(place, said), said]
