"""Continuous batching on a transformers model: requests join and leave between forward passes."""

import asyncio
from collections.abc import AsyncIterable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch.nn.functional import pad
from transformers import PreTrainedModel

from actors.rollout.engines.kv_cache import layer_kinds, new_cache
from actors.rollout.engines.partial_reply import PartialReply
from actors.rollout.engines.prefix_cache import MIN_PREFIX, PrefixCache, as_batch
from actors.rollout.engines.protocol import Request
from learner.head import masked
from t2spo_ray.config import Config
from t2spo_ray.modeling.packing import Pack, enable_packing
from t2spo_ray.modeling.policy import indices, load_policy, logits_at, model_tensors
from t2spo_ray.modeling.vision import VisionTower, load_tower
from t2spo_ray.prompt import Piece, Prompt
from t2spo_ray.types import Reply

PREFILL_TOKENS = 4096
"""Prompt tokens taken in between two decoding steps."""


@dataclass
class _Stream:
    request: Request
    partial: PartialReply
    rng: np.random.Generator
    done: asyncio.Future[Reply]
    fed: int = 0
    """How many of its tokens the KV cache holds."""

    def unfed(self) -> list[int]:
        start = self.fed - len(self.request.prompt)
        return (
            self.partial.ids[start:] if start >= 0 else self.request.prompt.ids[self.fed :].tolist() + self.partial.ids
        )

    def so_far(self) -> Prompt:
        """The prompt, and the tokens that have been sampled."""
        return Prompt.joined(self.request.prompt, np.array(self.partial.ids, np.int32))


def _sample(streams: list[_Stream], logits: torch.Tensor) -> None:
    """Sample each stream's next token with its own generator, so that its neighbours in a batch do not matter."""
    temperature = torch.tensor([float(each.request.temperature) for each in streams], device=logits.device)
    uniform = torch.tensor([each.rng.random() for each in streams], device=logits.device)
    scores = logits.float() / torch.where(temperature > 0, temperature, 1.0)[:, None]
    scores = masked(scores, [stream.partial.options for stream in streams])
    logprobs = scores.log_softmax(dim=1)
    below = logprobs.exp().cumsum(dim=1, dtype=torch.float64)
    drawn = torch.searchsorted(below, (uniform.clamp(min=1e-12) * below[:, -1])[:, None])
    chosen = torch.where(temperature[:, None] > 0, drawn, scores.argmax(dim=1, keepdim=True))
    for stream, [token], [logprob] in zip(streams, chosen.tolist(), logprobs.gather(1, chosen).tolist(), strict=True):
        stream.partial.add(token, logprob)


class _Batch:
    """Streams that share a KV cache. `mask` says which of its columns each stream has filled.

    Full attention allows gaps between those columns. A sliding window would count them, and a recurrent layer would
    take them in, so with such layers a row has padding only before its first token.
    """

    def __init__(
        self, streams: list[_Stream], kinds: list[str], device: torch.device, tower: VisionTower | None
    ) -> None:
        self.streams = streams
        self._tower = tower
        self.cache = new_cache(kinds)
        self.mask = torch.zeros((len(streams), 0), dtype=torch.long, device=device)
        self._allows_gaps = {*kinds} == {"full_attention"}

    def start_from(self, prefixes: list[torch.Tensor]) -> None:
        """Give each new stream the keys and values of the start of its prompt."""
        self.cache, self.mask = as_batch(prefixes)
        for stream, length in zip(self.streams, self.mask.sum(dim=1).tolist(), strict=True):
            stream.fed = length

    def advance(self, model: PreTrainedModel, prefixes: PrefixCache, *, packed: bool) -> None:
        """Run the model once, sample for each stream that is fully fed, and let the finished ones go."""
        unfed = [stream.unfed() for stream in self.streams]
        is_new = not self.mask.shape[1]
        if not (is_new or self._allows_gaps):
            shortest = min(map(len, unfed))
            unfed = [tokens[:shortest] for tokens in unfed]
        logits = self._prefill(model) if packed and is_new else self._feed(model, unfed)
        for stream, tokens in zip(self.streams, unfed, strict=True):
            stream.fed += len(tokens)
        ready = [row for row, stream in enumerate(self.streams) if not stream.unfed()]
        _sample([self.streams[row] for row in ready], logits[ready])
        for row, stream in enumerate(self.streams):
            if stream.partial.done and stream.fed >= MIN_PREFIX and self._allows_gaps:
                prefixes.add(stream.so_far()[: stream.fed], self.cache, row, self.mask[row].nonzero()[:, 0])
            if stream.partial.done and not stream.done.cancelled():
                stream.done.set_result(stream.partial.reply())
        self._keep([row for row, stream in enumerate(self.streams) if not stream.done.done()])

    def _prefill(self, model: PreTrainedModel) -> torch.Tensor:
        prompts = [stream.so_far() for stream in self.streams]
        lengths = np.array([*map(len, prompts)])
        self.mask = indices(np.arange(lengths.max()) < lengths[:, None], model.device)
        pack = Pack.of(prompts, model.device)
        places = indices(pack.paths[pack.path_of, lengths - 1], model.device)
        return self._logits(model, places, pack.arguments | {"pack_cache": self.cache}, pack.pieces)

    def _feed(self, model: PreTrainedModel, unfed: list[list[int]]) -> torch.Tensor:
        ids, filled = np.zeros((2, len(unfed), max(map(len, unfed))), np.int64)
        for row, tokens in enumerate(unfed):
            ids[row, -len(tokens) :] = tokens
            filled[row, -len(tokens) :] = 1
        self.mask = torch.cat([self.mask, torch.tensor(filled, device=model.device)], dim=1)
        rows, width = ids.shape
        inputs = {
            "input_ids": torch.tensor(ids, device=model.device),
            "attention_mask": self.mask,
            "position_ids": (self.mask.cumsum(dim=1) - 1).clamp(min=0)[:, -width:],
            "past_key_values": self.cache,
        }
        pieces = (
            Piece(stream.request.prompt, stream.fed, stream.fed + len(tokens), (row + 1) * width - len(tokens))
            for row, (stream, tokens) in enumerate(zip(self.streams, unfed, strict=True))
        )
        return self._logits(model, torch.arange(width - 1, rows * width, width, device=model.device), inputs, pieces)

    def _logits(
        self, model: PreTrainedModel, places: torch.Tensor, inputs: dict[str, Any], pieces: Iterable[Piece]
    ) -> torch.Tensor:
        if self._tower:
            inputs = self._tower.with_images(inputs, [*pieces], model.config)
            self._tower.trim()
        return logits_at(model, places, **inputs)

    def absorb(self, other: "_Batch") -> "_Batch":
        if not (self.streams and other.streams):
            return self if self.streams else other
        width = max(self.mask.shape[1], other.mask.shape[1])
        for layer, joining in zip(self.cache.layers, other.cache.layers, strict=True):
            layer.join(joining)
        self.mask = torch.cat([pad(mask, (width - mask.shape[1], 0)) for mask in (self.mask, other.mask)])
        self.streams += other.streams
        return self

    def _keep(self, rows: list[int]) -> None:
        if len(rows) == len(self.streams):
            return
        staying = {*rows}
        last = reversed(rows)  # the last rows fill the gaps, so that no other has to move
        rows = [place if place in staying else next(last) for place in range(len(rows))]
        self.streams = [self.streams[row] for row in rows]
        mask = self.mask[rows]
        start = int(mask.any(dim=0).long().argmax())  # columns before it served only the streams that left
        self.mask = mask[:, start:]
        for layer in self.cache.layers:
            layer.keep(rows, start)


class TransformersEngine:
    """An `UpdatableEngine` on a transformers model.

    A prompt shares its prefix with those that join with it, or with a request that these weights have finished.
    Forward passes run on the event loop, which makes their batches reproducible.
    """

    def __init__(self, folder: Path, stop_ids: Collection[int], config: Config, *, blank: bool = False) -> None:
        device = "cuda" if config.rollout.gpus else "cpu"
        dtype = getattr(torch, config.model.dtype)
        self._model = load_policy(folder, device, dtype, trust=config.model.trust_remote_code)
        self._tower = load_tower(folder, config.model, device)
        if blank:
            noise = torch.Generator(device)  # the global generator may be the learner's too
            for tensor in model_tensors(self._model).values():
                if tensor.is_floating_point():
                    tensor.data.uniform_(-1e-3, 1e-3, generator=noise)
        self._kinds = layer_kinds(self._model.config)
        self._packed = config.model.packing and enable_packing(self._model)
        self._stop_ids = stop_ids
        self._max_tokens = config.rollout.max_reply_tokens
        self._prefixes = PrefixCache(config.rollout.concurrency)
        self._waiting: list[_Stream] = []
        self._serving: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> Reply:
        partial = PartialReply(request, self._stop_ids, self._max_tokens)
        if partial.done:
            return partial.reply()
        done = asyncio.get_running_loop().create_future()
        self._waiting.append(_Stream(request, partial, np.random.default_rng(request.seed), done))
        self._serving = self._serving or asyncio.create_task(self._serve())
        return await done

    async def load(self, buckets: AsyncIterable[bytes]) -> None:
        while self._serving:
            await self._serving
        self._prefixes.clear()
        stale = model_tensors(self._model)
        async for bucket in buckets:
            for name, weight in safetensors.torch.load(bucket).items():
                stale.pop(name).data.copy_(weight)
        if stale:
            raise RuntimeError(f"no new weights came for {', '.join(stale)}")

    async def sleep(self) -> None:
        self._prefixes.clear()
        torch.cuda.empty_cache()

    def close(self) -> None:
        pass

    async def _serve(self) -> None:
        running = self._batch([])
        admitted: list[_Stream] = []
        try:
            while running.streams or self._waiting:
                admitted = self._admit()
                with torch.inference_mode():
                    joining = self._batches(admitted)
                    for batch in (running, *joining):
                        if batch.streams:
                            batch.advance(self._model, self._prefixes, packed=self._packed)
                    for batch in joining:
                        running = running.absorb(batch)
                await asyncio.sleep(0)
        except Exception as error:
            for stream in running.streams + admitted + self._waiting:
                if not stream.done.done():
                    stream.done.set_exception(error)
            self._waiting = []
        finally:
            self._serving = None

    def _batch(self, streams: list[_Stream]) -> _Batch:
        return _Batch(streams, self._kinds, self._model.device, self._tower)

    def _batches(self, streams: list[_Stream]) -> tuple[_Batch, _Batch]:
        """Two batches of the new streams: those with no useful cached prefix, and those with one."""
        unknown = []
        known = []
        prefixes = []
        for stream in streams:
            prefix = self._prefixes.find(stream.request.prompt[:-1])  # the last token has to give logits
            if prefix is None:
                unknown.append(stream)
            else:
                known.append(stream)
                prefixes.append(prefix)
        continuing = self._batch(known)
        if known:
            continuing.start_from(prefixes)
        return self._batch(unknown), continuing

    def _admit(self) -> list[_Stream]:
        count = longest = tokens = 0
        for stream in self._waiting:
            prompt = stream.request.prompt
            longest = max(longest, len(prompt))
            tokens += len(prompt) - (prompt.shared_length(self._waiting[count - 1].request.prompt) if count else 0)
            if count and (tokens if self._packed else (count + 1) * longest) > PREFILL_TOKENS:
                break
            count += 1
        admitted = self._waiting[:count]
        del self._waiting[:count]
        return admitted
