"""The benchmark's command line, and the order of its parts."""

import argparse
import sys
import time
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks import gpu
from benchmarks.gpu import stages
from benchmarks.gpu.checkpoint import check_checkpoint
from benchmarks.gpu.gradients import VARIANTS, check_gradient
from benchmarks.gpu.inputs import LORA, Setup, write_models
from benchmarks.gpu.runner import Part, run_side_by_side


def schedule(setup: Setup) -> list[list[list[Part]]]:
    """The parts, as groups that run one after another. A group's queues run side by side, each in a process.

    Timed parts have the GPU to themselves. The checks mostly wait for the compiler or the disk, so they share it.
    At the tiny size all are in one queue, since starting a process takes longer than most of them.
    """
    first = [
        Part("setup", partial(write_models, setup)),
        Part("generation", partial(stages.generation, setup)),
        Part("tabpfn", partial(stages.tabpfn, setup)),
    ]
    learner = [Part("round", partial(stages.whole_round, setup)), Part("kernels", partial(stages.kernels, setup))]
    modes = {"full": setup, "lora": setup.with_settings(LORA)}
    variants = {
        name: settings
        for name, settings in VARIANTS.items()
        if setup.recipe.learner.compile or "learner.compile" not in settings
    }
    checks = [
        [Part(f"gradient/{mode}/{name}", partial(check_gradient, each, variants[name])) for name in variants]
        for mode, each in modes.items()
    ]
    checks.append([Part(f"checkpoint/{mode}", partial(check_checkpoint, each)) for mode, each in modes.items()])
    if setup.work.device == "cpu":
        return [[[*chain(first, learner, *checks)]]]
    return [[first], [learner], checks]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description=gpu.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="run only these")
    parser.add_argument("--tiny", action="store_true", help="a tiny model and round, on the CPU")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True, help="learner.compile")
    parser.add_argument("--limit", type=float, default=300, metavar="SECONDS", help="for each part (default: 300)")
    args = parser.parse_args(arguments)
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("torch sees no CUDA GPU. --tiny runs on the CPU")

    began = time.monotonic()
    failed: list[str] = []
    with TemporaryDirectory() as folder:
        groups = schedule(Setup.of(Path(folder), tiny=args.tiny, compile=args.compile))
        names = [part.name for queues in groups for part in chain(*queues)]
        for start in args.parts:
            if not any(name.startswith(start) for name in names):
                parser.error(f"no part's name starts with {start!r}. The parts: {', '.join(names)}")
        wanted = [name for name in names if name.startswith(("setup", *args.parts)) or not args.parts]
        for queues in groups:
            failed += run_side_by_side([[part for part in each if part.name in wanted] for each in queues], args.limit)
    summary = f"{len(wanted) - len(failed)} of {len(wanted)} parts passed in {time.monotonic() - began:.0f} s"
    print(f"{summary}. FAILED: {', '.join(failed)}" if failed else summary)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
