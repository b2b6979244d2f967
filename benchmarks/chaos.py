"""Kills a run's actors while its environment misbehaves, then checks that it came out as an undisturbed run does.

    python -m benchmarks.chaos OUT [KEY=VALUE ...] [--kills 50] [--seed 0]

The seed decides who is killed and after what wait. One kill in four comes while the run is still recovering from
the last. The first hits the warm start. The environment is `unruly.py`, whose passing faults the undisturbed run is
spared. It exits with 1 unless episodes, history and weights are equal bit for bit.
"""

import argparse
import json
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq

from benchmarks.runs import SHORT_ROUNDS, actors, require_success, rounds, start

KINDS = ("rollout", "memory", "learner")
PATIENT = ["run.checkpoint_every=2", "run.keep_checkpoints=1", "run.recoveries=50", "rollout.retries=8"]
UNRULY = [f"env.name={Path(__file__).with_name('unruly.py')}", "rollout.hang_seconds=20", "rollout.max_set_aside=0.9"]
UNRULY += ["rollout.retry_seconds=0"]


def disturb(run: psutil.Popen, folder: Path, kills: int, rng: random.Random) -> Counter[str]:
    def until(condition: Callable[[], object]) -> None:
        while not condition():
            if run.poll() is not None:
                sys.exit(f"the run ended after {killed.total()} kills; see {folder}.log")
            time.sleep(0.1)

    def kill(kind: str, place: float) -> bool:
        with suppress(psutil.NoSuchProcess, IndexError):
            alive = actors(run)[kind]
            alive[int(place * len(alive))].kill()
            return True
        return False

    def play_on(more: int) -> None:
        reached = len(rounds(folder))
        until(lambda: len(rounds(folder)) >= reached + more)

    killed: Counter[str] = Counter()
    for number in range(kills):
        kind, place = rng.choice(KINDS) if number else "warmstart", rng.random()
        if number and rng.random() < 0.75:
            play_on(1)
        time.sleep(rng.uniform(0, 2))
        until(lambda: kill(kind, place))  # noqa: B023
        killed[kind] += 1
        print(f"kill {number + 1}: {kind}, with {len(rounds(folder))} rounds logged", file=sys.stderr)
    play_on(3)
    return killed


def differences(ours: Path, theirs: Path) -> list[str]:
    """The sampler's log-probabilities are left out: their last bits depend on who shared a batch."""

    def content(file: Path) -> object:
        return (
            repr(pq.read_table(file).drop(["logprobs"]).to_pydict()) if file.suffix == ".parquet" else file.read_bytes()
        )

    def files(run: Path) -> dict[str, object]:
        found = [*run.glob("episodes/train-*"), *run.glob("checkpoints/round-*/**/*.safetensors")]
        return {str(file.relative_to(run)): content(file) for file in found}

    def results(run: Path) -> list[dict[str, float]]:
        kept = ("round", "train/", "credit/", "policy/loss")
        return [{key: value for key, value in line.items() if key.startswith(kept)} for line in rounds(run)]

    left, right = (files(run) | {"metrics.jsonl": results(run)} for run in (ours, theirs))
    return sorted(name for name in left | right if left.get(name) != right.get(name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    disturbed, steady, settings = args.out / "disturbed", args.out / "steady", SHORT_ROUNDS + PATIENT + UNRULY
    settings, book = settings + args.overrides, args.out.absolute() / "faults"
    faults = {disturbed: [f"env.options.book={book}", f"env.options.seed={args.seed}"], steady: []}

    run = start(disturbed, [*settings, *faults[disturbed], "run.rounds=100000"])
    try:
        killed = disturb(run, disturbed, args.kills, random.Random(args.seed))
    finally:
        if run.poll() is None:
            run.terminate()
    require_success(run, disturbed, 128 + signal.SIGTERM)
    last = int(max(disturbed.glob("checkpoints/round-*")).name.removeprefix("round-"))
    for folder in (disturbed, steady):  # the first may have been stopped before that round's evaluation
        require_success(start(folder, [*settings, *faults[folder], f"run.rounds={last}", "run.resume=true"]), folder)
    unequal = differences(disturbed, steady)
    met = Counter(name for path in book.iterdir() if (name := path.name.partition("-")[0]) != "built")
    met["set_aside"] = int(sum(line.get("train/set_aside", 0) for line in rounds(disturbed)))
    met["rounds_with_overflow"] = sum(line.get("train/overflowed", 0) > 0 for line in rounds(disturbed))
    print(json.dumps({"kills": killed, "faults": met, "rounds": last, "files_that_differ": unequal}))
    sys.exit(bool(unequal))


if __name__ == "__main__":
    main()
