"""What a rollout needs from an engine."""

from collections.abc import AsyncIterable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from t2spo_ray.modeling.grammar import Grammar
from t2spo_ray.prompt import Prompt
from t2spo_ray.types import Reply


@dataclass(frozen=True)
class Request:
    """A prompt to sample one reply to."""

    prompt: Prompt
    temperature: float
    """0 is greedy."""
    seed: int
    choices: Sequence[tuple[int, ...]] | None = None
    """The only replies that may be sampled, each ending in a stop token. None for free text."""
    max_tokens: int | None = None
    """A limit on free text that is lower than `rollout.max_reply_tokens`."""
    stop: Callable[[list[int]], bool] | None = None
    """Whether free text ends after these tokens."""
    grammar: Grammar | None = None
    """The grammar that free text must follow. A token limit may still cut it short."""


class Engine(Protocol):
    """A sampler: token ids in, token ids and their log-probabilities out."""

    async def generate(self, request: Request) -> Reply:
        """The reply to a request. Concurrent requests are batched, and each returns as soon as it is done."""


class UpdatableEngine(Engine, Protocol):
    """An engine that takes new weights between rounds."""

    async def load(self, buckets: AsyncIterable[bytes]) -> None:
        """Finish the requests in progress, replace the weights in place, and drop all that the old ones computed.

        Each bucket is a safetensors file with some of the weights.
        """

    async def sleep(self) -> None:
        """Free what GPU memory can be freed, until the next weights arrive."""

    def close(self) -> None:
        """Shut the engine down."""


@runtime_checkable
class WeightReceiver(Protocol):
    """An engine that the learner can send weights to directly, from GPU to GPU."""

    async def pause(self) -> None:
        """Get ready for weights: awake, idle, and with an empty prefix cache."""

    async def transfer(self, method: str, arguments: dict[str, Any]) -> None:
        """Run one step of vLLM's weight transfer."""

    async def resume(self) -> None:
        """Take requests again."""
