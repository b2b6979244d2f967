"""The stages of a round, timed: generation, TabPFN, the read pass and the update."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
from torch._dynamo.utils import calculate_time_spent
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from actors.rollout.engines import make_engine
from benchmarks.arithmetic import PlainProduct, attending, counting, learner_flops
from benchmarks.gpu.inputs import Setup, random_episodes
from benchmarks.gpu.runner import CheckFailed
from benchmarks.round import Phases, broadcast, compile_passes, generate, hold_moments, measured, train
from learner.agreement import require_agreement
from learner.batching import Row
from learner.footprint import Footprint, estimator_bytes
from learner.readings import on_host
from learner.update import Learner
from t2spo_ray.method.estimator.features import COUNTERS
from t2spo_ray.method.estimator.history import History
from t2spo_ray.method.estimator.regressors import load_regressor
from t2spo_ray.method.estimator.snapshot import Snapshot
from t2spo_ray.method.outcome import outcome_advantage
from t2spo_ray.types import Advantages, Episode, ScoredBatch, steps_of

GENERATED_STEPS = 3
"""The step limit of the generated episodes."""
EMBEDDING_WIDTH = 384
"""Of all-MiniLM-L6-v2, the recipe's encoder."""
KERNELS = 10
KERNEL_NAME_LENGTH = 150

_warm: dict[str, Learner] = {}
"""This process's compiled learner by its folder, which the profile takes over from the round."""


def generation(setup: Setup) -> Iterator[str]:
    """Send the learner's weights to a blank engine, sample from it, and compare the two's log-probabilities."""
    work = replace(setup.work, max_steps=GENERATED_STEPS)
    rollout = {"engine": "transformers", "gpus": int(work.device == "cuda"), "max_reply_tokens": work.reply}
    setup = setup.with_settings({"rollout": rollout, "learner.compile": False})
    learner = setup.learner()
    phases: Phases = {}
    engine = make_engine(setup.model, (), setup.recipe, blank=True)
    with closing(engine), closing(asyncio.new_event_loop()) as events:
        with measured(phases, "sync", work.device):
            events.run_until_complete(broadcast(engine, learner))
        with measured(phases, "generation", work.device):
            episodes = events.run_until_complete(generate(engine, work))
    sampled = np.concatenate([step.reply.logprobs for step in steps_of(episodes)])
    seconds = phases["generation"]["seconds"]
    yield f"weight sync to the transformers engine in {phases['sync']['seconds']:.1f} s"
    yield f"{len(sampled):,} tokens of {len(episodes)} episodes in {seconds:.1f} s, {len(sampled) / seconds:,.0f} tok/s"
    gap = float(np.abs(np.concatenate(_logprobs(learner, episodes)) - sampled).mean())
    yield f"the engine's log-probabilities are {gap:.4f} nats from the learner's on average"
    if not np.isfinite(gap):
        raise CheckFailed("some log-probabilities are not finite")
    require_agreement(gap, setup.recipe, "after the weight sync")


def tabpfn(setup: Setup) -> Iterator[str]:
    """Prompt TabPFN with a full history, and predict a round's states. Random vectors stand in for embeddings."""
    from benchmarks.random_tabpfn import write_random_v2  # a missing `tabpfn` fails this part alone

    device = setup.work.device
    torch.manual_seed(0)
    recipe = setup.with_settings({"estimator.checkpoint": str(write_random_v2(setup.folder))}).recipe
    config = recipe.estimator
    rng = np.random.default_rng(0)
    width = len(config.state_fields) * EMBEDDING_WIDTH + COUNTERS
    labels = rng.integers(1, recipe.env.max_steps, config.capacity).astype(float)
    history = History(config.capacity, rng.normal(size=(config.capacity, width)), labels)
    states = rng.normal(size=(sum(setup.work.lengths()), width))
    regressor = load_regressor(config, device)
    phases: Phases = {}
    with measured(phases, "fit", device):
        snapshot = Snapshot(history, regressor, config)
    with measured(phases, "predict", device):
        predicted = snapshot.predict(states)
    yield (
        f"TabPFN v2's architecture with random weights: {len(history):,} rows in {phases['fit']['seconds']:.1f} s, "
        f"{len(states):,} predictions in {phases['predict']['seconds']:.1f} s"
    )
    yield _memory(phases, estimator_bytes(recipe), device)
    if not np.isfinite(predicted).all():
        raise CheckFailed("some predictions are not finite")


def whole_round(setup: Setup) -> Iterator[str]:
    """The read pass and the update of a round, with GRPO's advantages.

    The reference's log-probabilities stand in for the engine's, so `learner.old_logprobs=auto` makes no old-policy
    pass. In a real run that holds while the gap that `generation` prints is at most 0.02. On a GPU, peak memory
    includes 0.4 GB for the plain matrix product.
    """
    config, device = setup.recipe, setup.work.device
    began = time.perf_counter()
    learner = _warm_learner(setup)
    compiling = _compile_seconds()
    yield f"loaded and warmed up in {time.perf_counter() - began:.0f} s, of which {compiling:.0f} s to compile"

    episodes = random_episodes(setup.work)
    steps = steps_of(episodes)
    tokens = sum(len(step.prompt) + len(step.reply.ids) for step in steps)
    phases: Phases = {}
    passes: list[int] = []
    pairs: list[int] = []
    plain = PlainProduct(device, getattr(torch, config.model.dtype))
    model = learner.policy.model
    with learner.policy.reference() as reference:
        models = model, reference
    with counting(passes, *models), attending(pairs, *models), plain.between_passes(*models):
        with measured(phases, "read", device):
            readings = learner.read(episodes)
        reading = phases["read"]["seconds"] - plain.seconds
        yield f"read pass over {len(steps):,} steps of {tokens:,} tokens in {reading:.1f} s"
        episodes = _as_sampled(episodes, readings["reference"], learner.version)
        advantages = Advantages(outcome_advantage(episodes, config.algorithm))
        with measured(phases, "update", device):
            metrics = learner.update(ScoredBatch(episodes, readings, advantages))
    seconds = sum(phase["seconds"] for phase in phases.values()) - plain.seconds

    recompute = model.is_gradient_checkpointing
    yield (
        f"update in {seconds - reading:.1f} s, {'with' if recompute else 'without'} gradient checkpointing; "
        f"recompiling took {_compile_seconds() - compiling:.1f} s of it and the read pass"
    )
    yield ", ".join(f"{key} {metrics.get(f'policy/{key}', np.nan):.3g}" for key in ("grad_norm", "kl", "sampler_gap"))
    tflops = learner_flops(model, steps, sum(passes), sum(pairs)) / seconds / 1e12
    matmul = fmean(plain.tflops)
    yield f"{tflops:.3g} TFLOP/s, {tflops / matmul:.0%} of a plain {config.model.dtype} matrix product's {matmul:.3g}"
    footprint = Footprint.of(model.num_parameters(), model.config, config, learner.needs)
    yield _memory(phases, footprint.peak(recompute=recompute, reshard=True), device)
    if skipped := metrics["policy/skipped_steps"]:
        raise CheckFailed(f"the loss or the gradient was not finite in {skipped} optimizer steps")


def kernels(setup: Setup) -> Iterator[str]:
    """Profile the read pass and the update of one mini-batch. On a CPU, torch's operators stand in for kernels."""
    learner = _warm_learner(setup)
    fit = np.cumsum(setup.work.lengths()) <= setup.recipe.learner.minibatch
    episodes = random_episodes(setup.work)[: fit.sum()]
    episodes = _as_sampled(episodes, _logprobs(learner, episodes), learner.version)
    on_gpu = setup.work.device == "cuda"
    phases: Phases = {}
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    with profile(activities=[activity], acc_events=True) as trace, measured(phases, "profiled", setup.work.device):
        train(learner, episodes, setup.recipe)
    costs = [
        ((each.self_device_time_total if on_gpu else each.self_cpu_time_total) / 1e6, each.count, each.key)
        for each in trace.key_averages()
        if each.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU) and not each.is_user_annotation
    ]
    busy = sum(seconds for seconds, _, _ in costs)
    if not busy:
        raise CheckFailed("torch's profiler recorded no kernel")
    yield f"{len(steps_of(episodes))} steps in {phases['profiled']['seconds']:.2f} s, of which {busy:.2f} s in kernels"
    for seconds, calls, name in sorted(costs, reverse=True)[:KERNELS]:
        yield f"{seconds / busy:5.1%} {calls:6} calls  {name.replace('at::native::', '')[:KERNEL_NAME_LENGTH]}"


def _warm_learner(setup: Setup) -> Learner:
    """A learner as it is after a run's first step: compiled, and holding Adam's moments."""
    if (key := str(setup.model)) not in _warm:
        learner = setup.learner()
        hold_moments(learner)
        with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):  # or it would go on uncompiled
            compile_passes(learner)
        _warm[key] = learner
    return _warm[key]


def _compile_seconds() -> float:
    """The time that this process has spent in `torch.compile` so far."""
    return calculate_time_spent()["total_wall_time"]


def _logprobs(learner: Learner, episodes: list[Episode]) -> list[np.ndarray]:
    return on_host(learner.logprobs(Row.of_steps(steps_of(episodes))))


def _as_sampled(episodes: list[Episode], logprobs: Iterable[np.ndarray], version: int) -> list[Episode]:
    """The episodes, as if that version of the policy had sampled each step with these log-probabilities."""
    each = iter(logprobs)
    return [
        replace(
            episode,
            steps=[
                step.changed(reply=replace(step.reply, logprobs=next(each)), version=version) for step in episode.steps
            ],
        )
        for episode in episodes
    ]


def _memory(phases: Phases, estimate: float, device: str) -> str:
    """The line on peak memory. What the allocator reserved beyond what was allocated is fragmentation."""
    peak = max(phase["peak_gb"] for phase in phases.values())
    kind = f"allocated and {torch.cuda.max_memory_reserved() / 1e9:.1f} reserved" if device == "cuda" else "resident"
    return f"peak memory {peak:.1f} GB {kind}; our estimate for a GPU is {estimate / 1e9:.1f}"
