"""One fixed round, by verl-agent's procedure and by ours.

    python -m benchmarks.round [--size cpu|gpu|pretrained] [--games FOLDER] [--trl] [--old learner] [--no-compile] ...

The model has random weights, or is SmolLM2-135M-Instruct, which only TRL is run against. With
 --games the prompts are those of real ALFWorld games, and replies vary in length.
All ways get the same prompts. Without --games, --trl and --credit it needs only
torch, transformers and pydantic.
The defaults are those of alfworld-1.5b-one-gpu. Compiling is done once in a run, so a round bears its share of it.
Each way has a process of its own. Memory is torch's peak on a GPU, and else the peak resident set on Linux.
On a CPU our learner keeps the memory that it frees. The other ways do so too, as all would on a GPU, under
 MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=99999999999.
The last line has ratios: the other way's time or memory over ours.
"""

import argparse
import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np
import safetensors.torch
import torch

from actors.rollout.engines import UpdatableEngine, make_engine
from benchmarks.arithmetic import PlainProduct, attending, counting, learner_flops
from benchmarks.lockstep import Lockstep
from benchmarks.workload import SIZES, Workload
from learner.batching import Row
from learner.compiling import LONG_SUM
from learner.update import Learner, PreparedBatch
from t2spo_ray.config import Config
from t2spo_ray.method.outcome import outcome_advantage
from t2spo_ray.method.registry import algorithm_needs
from t2spo_ray.types import Advantages, Episode, ScoredBatch

Phases = dict[str, dict[str, float]]

ROUNDS = Config().run.rounds
"""Of the paper's run."""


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


def one_round(folder: Path, work: Workload, config: Config, *, ours: bool) -> Phases:
    phases: Phases = {}
    engine = make_engine(folder, (), config)
    learner = (
        Learner(folder, config, algorithm_needs(config), work.device)
        if ours
        else Lockstep(folder, config, work.device, work.baseline_rows)
    )
    if isinstance(learner, Learner):
        hold_moments(learner)
        if config.learner.compile:
            with measured(phases, "compile", work.device):
                compile_passes(learner)
    # Not `asyncio.run`, which in Python 3.11 takes seconds to format its result for an error that it discards.
    with measured(phases, "rollout", work.device), closing(asyncio.new_event_loop()) as events:
        episodes = events.run_until_complete(
            play(engine, work, learner) if isinstance(learner, Learner) else learner.play(engine, work)
        )
    if not work.pretrained:  # TRL keeps its engine too
        engine.close()
        del engine
    steps = [step for episode in episodes for step in episode.steps]
    passes: list[int] = []
    pairs: list[int] = []
    plain = PlainProduct(work.device, getattr(torch, config.model.dtype))
    with measured(phases, "learner", work.device), counting(passes), attending(pairs), plain.between_passes():
        if isinstance(learner, Learner):
            train(learner, episodes, config)
        else:
            learner.update(episodes)
    phases["learner"]["seconds"] -= plain.seconds
    if work.pretrained:
        engine.close()
    model = learner.policy.model if isinstance(learner, Learner) else learner.model
    phases["rollout"]["tokens_per_second"] = sum(len(step.reply.ids) for step in steps) / phases["rollout"]["seconds"]
    tokens, seconds = sum(len(step.prompt) + len(step.reply.ids) for step in steps), phases["learner"]["seconds"]
    phases["learner"] |= {"tokens_per_second": tokens / seconds, "passes": sum(passes) / tokens}
    tflops = learner_flops(model, steps, sum(passes), sum(pairs)) / seconds / 1e12
    phases["learner"] |= {
        "tflops": tflops,
        "matmul_share": tflops / fmean(plain.tflops),
        "best_matmul_share": tflops / max(plain.tflops),
    }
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
    parser.add_argument("--size", choices=SIZES, default="cpu")
    parser.add_argument("--games", help="a folder of ALFWorld's games, or `generated`")
    parser.add_argument("--tasks", type=int, help="the number of groups, in place of the size's")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="of every way, in place of the size's")
    parser.add_argument("--trl", action="store_true", help="also run TRL's GRPOTrainer")
    parser.add_argument("--engine", choices=["transformers", "vllm"], default="transformers", help="ours")
    parser.add_argument("--trl-engine", choices=["transformers", "vllm"], default="transformers")
    parser.add_argument("--own-prompt", action="store_true", help="with --games, also run ours with env.prompt=shared")
    parser.add_argument("--old", choices=["auto", "learner", "sampler"], default="auto", help="learner.old_logprobs")
    parser.add_argument("--shuffle", choices=["steps", "groups"], default="groups", help="learner.shuffle")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True, help="learner.compile")
    parser.add_argument("--credit", action="store_true", help="also score a paper-scale batch, as benchmarks.credit")
    parser.add_argument("--tenfold", action="store_true", help="in place of the baseline, ten times the episodes")
    parser.add_argument("--repeats", type=int, default=1, help="the ways take turns, and each phase's fastest counts")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    if args.games and args.tenfold:
        parser.error("--tenfold is for the fixed prompts; leave out --games")
    work = (
        replace(SIZES[args.size], tasks=1, max_steps=6, minibatch=16)
        if args.tenfold and args.size == "cpu"
        else SIZES[args.size]
    )
    work = replace(work, tasks=args.tasks or work.tasks, engine=args.engine, dtype=args.dtype or work.dtype)
    ours = partial(one_round, ours=True)
    ways: dict[str, tuple[Callable[..., Phases], Workload]] = {}
    if args.games:
        from benchmarks.real_work import RealWorkload

        if args.own_prompt:
            ways["shared"] = ours, RealWorkload.of(work, args.games, "shared")
        work = RealWorkload.of(work, args.games, "full")
    ways["ours"] = ours, work
    if args.tenfold:
        ways["tenfold"] = ours, replace(work, tasks=10 * work.tasks)
    elif not work.pretrained:
        ways["baseline"] = partial(one_round, ours=False), work
    if args.trl or work.pretrained:
        ways["trl"] = one_round_by_trl, replace(work, engine=args.trl_engine)
    found: dict[str, Phases] = {way: {} for way in ways}
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        pool.submit(work.write_model, Path(folder)).result()
        for way, (run, load) in [*ways.items()] * args.repeats:
            config = load.config(old_logprobs=args.old, compile=args.compile, shuffle=args.shuffle)
            for phase, figures in pool.submit(run, Path(folder), load, config).result().items():
                shown = "  ".join(f"{key} {value:.5g}" for key, value in figures.items())
                print(f"{way:9}{phase:9}", shown, flush=True)
                found[way][phase] = min(found[way].get(phase, figures), figures, key=itemgetter("seconds"))
    totals = {way: seconds_a_round(phases) for way, phases in found.items()}
    peaks = {way: max(phase["peak_gb"] for phase in phases.values()) for way, phases in found.items()}
    other = next(way for way in ("tenfold", "baseline", "trl") if way in found)
    total = totals["ours"]
    ratios = {"time_ratio" if args.tenfold else "speedup": totals[other] / total}
    ratios |= {name: found[other][name]["seconds"] / found["ours"][name]["seconds"] for name in ("rollout", "learner")}
    ratios["learner_memory"] = found[other]["learner"]["peak_gb"] / found["ours"]["learner"]["peak_gb"]
    ratios["matmul_share"] = found["ours"]["learner"]["matmul_share"]
    for name, figures, peer, we in [
        ("speedup_own_prompt", totals, "baseline", "shared"),
        ("memory_own_prompt", peaks, "baseline", "shared"),
        ("over_trl", totals, "trl", "ours"),
        ("over_trl_own_prompt", totals, "trl", "shared"),
        ("trl_memory", peaks, "trl", "ours"),
    ]:
        if peer in figures and we in figures:
            ratios[name] = figures[peer] / figures[we]
    if args.credit:
        from benchmarks.credit import seconds

        ratios["credit_share"] = (credit := seconds(work.device)["score"]) / (total + credit)
    print(json.dumps({key: round(value, 3) for key, value in ratios.items()}))


if __name__ == "__main__":
    main()
