"""One round of SmolLM2-135M-Instruct on a CPU, by us and by TRL's GRPOTrainer, with the same prompts and reply lengths.

    python -m benchmarks.round GAMES [--engine vllm] [--trl-engine vllm] [--dtype bfloat16] [--no-compile]

GAMES is a folder of ALFWorld's games, or `generated`. Each side has a process of its own, and memory is its peak
resident set. A round bears its share of a run's compiling. The last line has TRL's figures over ours.
"""

import argparse
import asyncio
import re
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import safetensors.torch
import torch

from actors.rollout.engines import UpdatableEngine, make_engine
from benchmarks.real_work import RealWorkload
from benchmarks.workload import SIZES, Workload
from learner.batching import Row
from learner.update import Learner, PreparedBatch
from t2spo_ray.config import Config
from t2spo_ray.method.outcome import outcome_advantage
from t2spo_ray.method.registry import algorithm_needs
from t2spo_ray.types import Advantages, Episode, ScoredBatch

Phases = dict[str, dict[str, float]]

ROUNDS = Config().run.rounds
"""Of the paper's run."""
LONG_SUM = 4096
"""On a CPU, torch has other kernels for sums of more terms. The first pack on each side of this is compiled."""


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
        peak = resident_peak(Path("/proc/self"))
    phases[name] = {"seconds": time.perf_counter() - began, "peak_gb": peak / 1e9}


def resident_peak(process: Path) -> int:
    """The peak bytes of a process under /proc, with those of its children, such as vLLM's."""
    children = [number for file in process.glob("task/*/children") for number in file.read_text().split()]
    own = sum(1024 * int(each) for each in re.findall(r"VmHWM:\s*(\d+)", (process / "status").read_text()))
    return own + sum(resident_peak(Path("/proc", number)) for number in children)


async def broadcast(engine: UpdatableEngine, learner: Learner) -> None:
    """Send the learner's weights to the engine."""

    async def buckets() -> AsyncIterator[bytes]:
        for bucket in learner.buckets():
            yield safetensors.torch.save(bucket)

    await engine.load(buckets())


async def generate(engine: UpdatableEngine, work: Workload) -> list[Episode]:
    """The workload's episodes, each at its own pace."""

    async def episode(number: int, length: int) -> Episode:
        async with slots:
            return work.episode(number, [await engine.generate(work.request(number, step)) for step in range(length)])

    slots = asyncio.Semaphore(work.config().rollout.concurrency)
    return await asyncio.gather(*(episode(*each) for each in enumerate(work.lengths())))


async def play(engine: UpdatableEngine, work: Workload, learner: Learner) -> list[Episode]:
    """A round's rollout: one broadcast, and then the episodes."""
    await broadcast(engine, learner)
    return await generate(engine, work)


def compile_passes(learner: Learner) -> None:
    """Make each kind of pass once, on a short pack and a long one, and leave no gradient."""
    rng = np.random.default_rng(0)
    for count in (2, LONG_SUM // 400 + 1):
        rows = [Row(each[:300], each[300:]) for each in rng.integers(1000, size=(count, 400), dtype=np.int32)]
        logprobs = learner.logprobs(rows)
        with torch.no_grad(), learner.policy.reference() as reference:
            learner.policy.forward.replies(reference, rows, 1.0)
        learner.accumulate(PreparedBatch(rows, np.ones(count), logprobs, logprobs, logprobs), range(count))
    for parameter in learner.policy.parameters:
        parameter.grad = None


def hold_moments(learner: Learner) -> None:
    """Take a step with no gradient. Only a run's first step has no Adam moments beside its activations."""
    for parameter in learner.policy.parameters:
        parameter.grad = torch.zeros_like(parameter)
    learner.optimizers["optimizer"].step(0.0)


def train(learner: Learner, episodes: list[Episode], config: Config) -> None:
    """The learner's stages of a round, with GRPO's advantages."""
    advantages = Advantages(outcome_advantage(episodes, config.algorithm))
    learner.update(ScoredBatch(episodes, learner.read(episodes), advantages))


def one_round(folder: Path, work: Workload, config: Config) -> Phases:
    phases: Phases = {}
    learner = Learner(folder, config, algorithm_needs(config), work.device)
    hold_moments(learner)
    if config.learner.compile:
        with measured(phases, "compile", work.device):
            compile_passes(learner)
    # Not `asyncio.run`, which in Python 3.11 takes seconds to format its result for an error that it discards.
    with closing(make_engine(folder, (), config)) as engine, closing(asyncio.new_event_loop()) as events:
        with measured(phases, "rollout", work.device):
            episodes = events.run_until_complete(play(engine, work, learner))
        with measured(phases, "learner", work.device):
            train(learner, episodes, config)
    return phases


def one_round_by_trl(folder: Path, work: Workload, config: Config) -> Phases:
    from benchmarks.trl_round import trl_round

    phases: Phases = {}
    trl_round(folder, work, config, partial(measured, phases, device=work.device))
    return phases


def seconds_a_round(phases: Phases) -> float:
    return sum(figures["seconds"] / (ROUNDS if name == "compile" else 1) for name, figures in phases.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("games")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--engine", choices=["transformers", "vllm"], default="transformers", help="ours")
    parser.add_argument("--trl-engine", choices=["transformers", "vllm"], default="transformers")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True, help="learner.compile")
    args = parser.parse_args()
    work = RealWorkload.of(replace(SIZES["pretrained"], engine=args.engine, dtype=args.dtype), args.games)
    sides = {"ours": (one_round, work), "trl": (one_round_by_trl, replace(work, engine=args.trl_engine))}
    found: dict[str, Phases] = {}
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        work.write_model(Path(folder))
        for side, (run, load) in sides.items():
            config = load.config(old_logprobs="auto", compile=args.compile, shuffle="groups")
            found[side] = pool.submit(run, Path(folder), load, config).result()
            for phase, figures in found[side].items():
                print(f"{side:9}{phase:9}", "  ".join(f"{key} {value:.5g}" for key, value in figures.items()))
    ours, trl = (max(phase["peak_gb"] for phase in phases.values()) for phases in found.values())
    print(f"time {seconds_a_round(found['trl']) / seconds_a_round(found['ours']):.2f}, memory {trl / ours:.2f}")


if __name__ == "__main__":
    main()
