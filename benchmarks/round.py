"""One fixed round, by verl-agent's procedure and by ours.

    python -m benchmarks.round [--size cpu|gpu] [--old sampler] [--compile] [--credit] [--tenfold]

The model has random weights. It needs torch, transformers and pydantic; only --credit needs the rest of the project.
Each way has a process of its own. Memory is torch's peak on a GPU, and else the peak resident set on Linux.
"""

import argparse
import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import safetensors.torch
import torch

from actors.rollout.engines import UpdatableEngine, make_engine
from benchmarks.lockstep import Lockstep
from benchmarks.workload import SIZES, Workload
from learner.update import Learner
from t2spo_ray.config import Config
from t2spo_ray.types import Episode

Phases = dict[str, dict[str, float]]


@contextmanager
def measured(phases: Phases, name: str, device: str) -> Iterator[None]:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")
    began = time.perf_counter()
    yield
    if device == "cuda":
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    phases[name] = {"seconds": time.perf_counter() - began, "peak_gb": peak / 1e9}


async def play(engine: UpdatableEngine, work: Workload, learner: Learner) -> list[Episode]:
    """One broadcast, and then each episode at its own pace."""

    async def buckets() -> AsyncIterator[bytes]:
        for bucket in learner.buckets():
            yield safetensors.torch.save(bucket)

    async def episode(number: int, length: int) -> Episode:
        async with slots:
            return work.episode(number, [await engine.generate(work.request(number, step)) for step in range(length)])

    slots = asyncio.Semaphore(work.config().rollout.concurrency)
    await engine.load(buckets())
    return await asyncio.gather(*(episode(*each) for each in enumerate(work.lengths())))


def one_round(folder: Path, work: Workload, config: Config, *, ours: bool) -> Phases:
    phases: Phases = {}
    engine, learner = make_engine(folder, (), config), (Learner if ours else Lockstep)(folder, config, work.device)
    with measured(phases, "rollout", work.device):
        episodes = asyncio.run(
            play(engine, work, learner) if isinstance(learner, Learner) else learner.play(engine, work)
        )
    del engine
    steps, passes = [step for episode in episodes for step in episode.steps], list[int]()
    with measured(phases, "learner", work.device), counting(passes):
        if isinstance(learner, Learner):
            learner.update(episodes, np.zeros(len(steps)))
        else:
            learner.update(episodes)
    model = learner.policy.model if isinstance(learner, Learner) else learner.model
    body = model.num_parameters() - model.get_input_embeddings().weight.numel()
    phases["rollout"]["tokens_per_second"] = len(steps) * work.reply / phases["rollout"]["seconds"]
    tokens, seconds = sum(len(step.prompt) + work.reply for step in steps), phases["learner"]["seconds"]
    phases["learner"] |= {"tokens_per_second": tokens / seconds, "passes": sum(passes) / tokens}
    phases["learner"]["tflops"] = 2 * body * sum(passes) / seconds / 1e12
    return phases


@contextmanager
def counting(passes: list[int]) -> Iterator[None]:
    """The tokens that enter a model. With a backward pass they count thrice; recomputing counts for nothing."""

    def note(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if isinstance(module, torch.nn.Embedding):
            passes.append(inputs[0].numel() * (3 if torch.is_grad_enabled() else 1))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="cpu")
    parser.add_argument("--old", choices=["learner", "sampler"], default="learner", help="learner.old_logprobs")
    parser.add_argument("--compile", action="store_true", help="learner.compile; compiling counts in the time")
    parser.add_argument("--credit", action="store_true", help="also score a paper-scale batch, as benchmarks.credit")
    parser.add_argument("--tenfold", action="store_true", help="in place of the baseline, ten times the episodes")
    args = parser.parse_args()
    work = (
        replace(SIZES[args.size], tasks=1, max_steps=6, minibatch=16)
        if args.tenfold and args.size == "cpu"
        else SIZES[args.size]
    )
    ways = {"ours": work} | ({"tenfold": replace(work, tasks=10 * work.tasks)} if args.tenfold else {"baseline": work})
    found = {}
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        pool.submit(work.write_model, Path(folder)).result()
        for way, load in ways.items():
            config = load.config(old_logprobs=args.old, compile=args.compile)
            found[way] = pool.submit(one_round, Path(folder), load, config, ours=way != "baseline").result()
            for phase, figures in found[way].items():
                print(
                    f"{way:9}{phase:9}", "  ".join(f"{key} {value:.5g}" for key, value in figures.items()), flush=True
                )
    ours, other = found.values()
    total, theirs = (sum(phase["seconds"] for phase in each.values()) for each in (ours, other))
    ratios = {"time_ratio" if args.tenfold else "speedup": theirs / total}
    ratios |= {phase: other[phase]["seconds"] / ours[phase]["seconds"] for phase in ours}
    ratios["learner_memory"] = other["learner"]["peak_gb"] / ours["learner"]["peak_gb"]
    if args.credit:
        from benchmarks.credit import seconds

        ratios["credit_share"] = (credit := seconds(work.device)["score"]) / (total + credit)
    print(json.dumps({key: round(value, 3) for key, value in ratios.items()}))


if __name__ == "__main__":
    main()
