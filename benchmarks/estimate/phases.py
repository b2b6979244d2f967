"""The seconds of each phase of a round, from the work that its episodes ask of the GPUs."""

import heapq
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from benchmarks.estimate import h100
from benchmarks.estimate.h100 import Engine, Model, Stream
from learner.batching import Row, plan_microbatches, plan_minibatches
from learner.footprint import Footprint, learner_room
from t2spo_ray.config import Config
from t2spo_ray.method.registry import algorithm_needs, resolved
from t2spo_ray.modeling.packing import Pack
from t2spo_ray.types import Episode, steps_of

QUERY_TILE, KEY_TILE = 128, 64
"""FlashAttention 2 computes whole tiles of scores, of this size in an H100's forward pass."""


@dataclass(frozen=True)
class Phase:
    seconds: float
    limit: float = 0.0
    """The seconds for the same work at the GPUs' peak rates."""


@dataclass
class Work:
    """The totals of some passes."""

    tokens: int = 0
    pairs: int = 0
    """Of a token and one that it attends to."""
    tiled_pairs: int = 0
    """Those in the tiles that the kernel computes."""

    def __add__(self, other: "Work") -> "Work":
        return Work(self.tokens + other.tokens, self.pairs + other.pairs, self.tiled_pairs + other.tiled_pairs)


def rollout(episodes: Sequence[Episode], config: Config, cpu_per_step: float) -> Phase:
    """The time to play these episodes. Groups go to the workers in turn."""
    workers = config.rollout.workers
    shares = ([each for each in episodes if each.assignment.group % workers == at] for at in range(workers))
    engines = [_played(share, config, cpu_per_step) for share in shares]
    return Phase(max(engine.clock for engine in engines), max(engine.limit for engine in engines))


def _played(episodes: Sequence[Episode], config: Config, cpu_per_step: float) -> Engine:
    """An engine after these episodes. Each request first takes its turn on the rollout actor's thread."""
    engine = Engine(Model.of(config), config.rollout.vllm.max_num_batched_tokens)
    unstarted = deque(range(len(episodes)))
    arriving: list[tuple[float, int, int]] = []
    busy_until = 0.0

    def ask(number: int, step: int) -> None:
        nonlocal busy_until
        busy_until = max(busy_until, engine.clock) + cpu_per_step
        heapq.heappush(arriving, (busy_until, number, step))

    for _ in episodes[: config.rollout.concurrency]:
        ask(unstarted.popleft(), 0)
    while arriving or engine.running or engine.waiting:
        if not (engine.running or engine.waiting):
            engine.clock = max(engine.clock, arriving[0][0])
        while arriving and arriving[0][0] <= engine.clock:
            _, number, at = heapq.heappop(arriving)
            step = episodes[number].steps[at]
            engine.waiting.append(Stream((number, at), step.prompt.tolist(), len(step.reply.ids)))
        for number, at in [stream.name for stream in engine.step() if stream.sampled == stream.length]:
            if at + 1 < len(episodes[number].steps):
                ask(number, at + 1)
            elif unstarted:
                ask(unstarted.popleft(), 0)
    return engine


def learner(episodes: list[Episode], config: Config) -> tuple[Phase, Phase, Work]:
    """The reference's pass, the update, and the update's work."""
    model = Model.of(config)
    ranks = config.learner.ranks
    config = resolved(config)
    footprint = Footprint.of(model.parameters, model.shape, config, algorithm_needs(config))
    recompute, _ = footprint.savings(config, learner_room(model.parameters, model.shape, config, h100.CARD_BYTES))
    began = time.process_time()
    rows = Row.of_steps(steps_of(episodes))
    making_rows = time.process_time() - began
    by_group = config.learner.shuffle == "groups"
    minibatches = plan_minibatches(episodes, config.learner.minibatch, 0, whole=False, by_group=by_group)

    def phase(parts: Sequence[Sequence[int]], *, trains: bool) -> tuple[Phase, Work]:
        # A backward pass is two forward passes, and in attention 2.5. The head projects again for its gradient.
        body, attention, head = (3 + recompute, 3.5 + recompute, 4) if trains else (1, 1, 1)
        seconds, limit, total = making_rows, 0.0, Work()
        for chosen in parts:
            began = time.process_time()
            plan = plan_microbatches(rows, chosen, config.learner.microbatch_tokens, ranks, True)
            seconds += time.process_time() - began  # the GPU is idle meanwhile
            each_rank = []
            for groups in plan:
                work = _work([[rows[index] for index in group] for group in groups])
                replies = sum(len(rows[index].reply) for group in groups for index in group)
                products = 2 * (body * work.tokens * model.body + head * replies * model.head)
                scores = attention * model.pair_flops * work.tiled_pairs
                adding = trains * len(groups) * 10 * model.parameters  # each gradient to the sum in float32
                each_rank.append(
                    products / h100.LEARNER_FLOPS + scores / h100.ATTENTION_FLOPS + adding / h100.MEMORY_BYTES
                )
                needed = 2 * (work.tokens * model.body + replies * model.head) + work.pairs * model.pair_flops
                limit += (3 if trains else 1) * needed / h100.PEAK_FLOPS / ranks
                total += work
            exchanged = (6 if trains else 2) * model.parameters * (ranks - 1) / ranks
            optimizer = trains * 46 * model.parameters / ranks  # clipping, AdamW, and the copy to bfloat16
            seconds += max(each_rank) + exchanged / h100.LINK_BYTES + optimizer / h100.MEMORY_BYTES
        return Phase(seconds, limit), total

    return phase([range(len(rows))], trains=False)[0], *phase(minibatches * config.learner.epochs, trains=True)


def _work(microbatches: list[list[Row]]) -> Work:
    work = Work()
    for rows in microbatches:
        spans = Pack.of([row.inputs for row in rows], torch.device("cpu")).spans
        for queries, keys in zip(spans.queries, spans.keys, strict=True):
            work.tokens += queries
            work.pairs += queries * (2 * keys - queries + 1) // 2
            seen = np.minimum(np.arange(keys - queries, keys, QUERY_TILE) + QUERY_TILE, keys)
            work.tiled_pairs += int(np.ceil(seen / KEY_TILE).sum()) * QUERY_TILE * KEY_TILE
    return work


def whole_round(
    trained: list[Episode], held_out: list[Episode], config: Config, cpu_per_step: float
) -> tuple[dict[str, Phase], Work]:
    """Each phase of a mean round, which bears its share of evaluations and checkpoints; and the update's work."""
    weights = 2 * Model.of(config).parameters
    read, update, work = learner(trained, config)
    evaluation = rollout(held_out, config, cpu_per_step)
    sleeping = config.run.shared_gpu * 2 * weights / h100.HOST_BYTES
    phases = {
        "rollout": rollout(trained, config, cpu_per_step),
        "read": read,
        "credit": Phase(h100.CREDIT_SECONDS),
        "update": update,
        "broadcast": Phase(sleeping + weights / h100.LINK_BYTES),
        "eval": Phase(evaluation.seconds / config.eval.every, evaluation.limit / config.eval.every),
        "checkpoint": Phase(6 * weights / h100.DISK_BYTES / config.run.checkpoint_every),
    }
    return phases, work
