"""What an H100 is assumed to take for a model's work. None of these rates has been measured by us."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from transformers import Qwen2Config

from t2spo_ray.config import Config

PEAK_FLOPS = 989e12
PEAK_BYTES = 3.35e12
LEARNER_FLOPS = 0.45 * PEAK_FLOPS
ENGINE_FLOPS = 0.6 * PEAK_FLOPS
ATTENTION_FLOPS = 0.25 * PEAK_FLOPS
MEMORY_BYTES = 0.8 * PEAK_BYTES
LINK_BYTES = 300e9
HOST_BYTES = 20e9
DISK_BYTES = 1e9
LAYER_SECONDS = 40e-6
CREDIT_SECONDS = 4.0
CARD_BYTES = 80e9
CACHE_BLOCK = 16

ASSUMPTIONS = f"""\
An H100 SXM peaks at {PEAK_FLOPS / 1e12:.0f} TFLOP/s and {PEAK_BYTES / 1e12} TB/s. Limits are at those rates.
The estimates have {LEARNER_FLOPS / PEAK_FLOPS:.0%} of the first in the learner, {ENGINE_FLOPS / PEAK_FLOPS:.0%} in \
the engine and {ATTENTION_FLOPS / PEAK_FLOPS:.0%} in attention, and {MEMORY_BYTES / PEAK_BYTES:.0%} of the second.
An engine's step takes {LAYER_SECONDS * 1e6:.0f} microseconds more for each layer. Its scheduler's Python is hidden \
behind the GPU, as is the learner's within a pass.
Copies run at {LINK_BYTES / 1e9:.0f} GB/s between GPUs, {HOST_BYTES / 1e9:.0f} to the host and \
{DISK_BYTES / 1e9:.0f} to the disk. TabPFN takes {CREDIT_SECONDS:.0f} s. No old-policy pass is needed."""

_SIZES = {"1.5B": (1536, 8960, 12, 2, 151936), "7B": (3584, 18944, 28, 4, 152064)}


@dataclass(frozen=True)
class Model:
    """The sizes of a Qwen2.5. Norms and biases are left out."""

    shape: Qwen2Config

    @classmethod
    def of(cls, config: Config) -> "Model":
        """The model that a recipe names."""
        size = config.model.name.split("-")[1]
        names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
        sizes = dict(zip(names, _SIZES[size], strict=True))
        return cls(Qwen2Config(**sizes, num_hidden_layers=28, tie_word_embeddings=size == "1.5B"))

    @cached_property
    def layers(self) -> int:
        return self.shape.num_hidden_layers

    @cached_property
    def cache_bytes(self) -> int:
        """Of one token's keys and values."""
        shape = self.shape
        return 4 * self.layers * shape.num_key_value_heads * shape.hidden_size // shape.num_attention_heads

    @cached_property
    def body(self) -> int:
        """The parameters of the blocks."""
        hidden = self.shape.hidden_size
        return hidden * (self.layers * (2 * hidden + 3 * self.shape.intermediate_size) + self.cache_bytes // 2)

    @cached_property
    def head(self) -> int:
        return self.shape.hidden_size * self.shape.vocab_size

    @cached_property
    def parameters(self) -> int:
        return self.body + self.head * (1 if self.shape.tie_word_embeddings else 2)

    @cached_property
    def pair_flops(self) -> int:
        """Of one token's attention to another, in a forward pass."""
        return 4 * self.layers * self.shape.hidden_size


@dataclass
class Stream:
    """A request in an engine."""

    name: tuple[Any, int]
    prompt: Sequence[int]
    length: int
    """Of its reply."""
    sampled: int = 0


@dataclass
class Engine:
    """Continuous batching with a prefix cache, on a clock that advances by what each step would take."""

    model: Model
    step_tokens: int
    clock: float = 0.0
    limit: float = 0.0
    """What the steps would have taken at peak rates."""
    waiting: deque[Stream] = field(default_factory=deque)
    running: list[Stream] = field(default_factory=list)
    _cached: set[int] = field(default_factory=set)

    def step(self) -> list[Stream]:
        """Take in the waiting prompts that fit, and return the streams that got a token."""
        model = self.model
        tokens = len(self.running)
        pairs = 0
        cache = model.cache_bytes * sum(len(each.prompt) + each.sampled for each in self.running)
        while self.waiting and tokens < self.step_tokens:
            self.running.append(stream := self.waiting.popleft())
            new = self._uncached(stream.prompt)
            tokens += new
            pairs += new * (len(stream.prompt) - new // 2)
        streams = self.running
        for stream in streams:
            stream.sampled += 1
        self.running = [each for each in streams if each.sampled < each.length]

        flops = 2 * (tokens * model.body + len(streams) * model.head)
        weights = 2 * (model.body + model.head)
        logits = 8 * 4 * len(streams) * model.shape.vocab_size  # the sampler passes over them about 8 times
        self.limit += max((flops + pairs * model.pair_flops) / PEAK_FLOPS, (weights + cache) / PEAK_BYTES)
        self.clock += max(flops / ENGINE_FLOPS, weights / MEMORY_BYTES) + model.layers * LAYER_SECONDS
        self.clock += pairs * model.pair_flops / ATTENTION_FLOPS + (cache + logits) / MEMORY_BYTES
        return streams

    def _uncached(self, prompt: Sequence[int]) -> int:
        """The number of a prompt's tokens that must be computed. Its blocks are cached from now on."""
        before = len(self._cached)
        ends = range(CACHE_BLOCK, len(prompt), CACHE_BLOCK)
        key = 0
        for end in ends:
            self._cached.add(key := hash((key, *prompt[end - CACHE_BLOCK : end])))
        return len(prompt) - CACHE_BLOCK * (len(ends) - (len(self._cached) - before))
