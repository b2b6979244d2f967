"""What a user waits for: each command and each way in, on a small input and on one a hundred times as large.

    python -m benchmarks.waits OUT [NAME ...] [--ray]

From the project's root. The policy is tiny, so that the time is ours. Each case is a new process with one thread, and
its CPU seconds include those of its children. Without `--ray` no case starts Ray.
"""

import argparse
import json
import os
import random
import shlex
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from t2spo_ray.studies.tables import table

SCALES = (1, 100)
COLOURS = ["red", "green", "blue", "black", "white", "pink"]
REWARD = "def right(row, reply):\n    return len(reply + row['prompt']) % 2 == 0\n"
ADAPTERS = ["gym:FrozenLake-v1", "gym:BabyAI-GoToLocal-v0", "twx:coin", "textarena:TicTacToe-v0", "recall"]
ADAPTERS += ["gem:game:GuessTheNumber-v0-easy"]
PLAY = """
import random, sys, envs
from actors.rollout.loop import play_in_turn
from actors.rollout.policies import scripted
from t2spo_ray.config.loading import load_config
from t2spo_ray.types import Assignment
config = load_config(None, [f"env.name={sys.argv[1]}", "env.max_steps=8", "env.context=conversation", "env.reply=text"])
spec = envs.load(config.env)
tasks = spec.checked_tasks("train")[: int(sys.argv[2])]
async def policy(situation):
    return scripted(random.choice(situation.choices() or [f"[{at}]" for at in range(9)]), config)
play_in_turn(policy, spec, config, [Assignment(task, 1, at, 0, 0, 1.0) for at, task in enumerate(tasks)])
"""
CREDIT = """
import random, sys
from t2spo_ray import Trajectory, make_algorithm
algorithm = make_algorithm("t2spo-gae")
def trajectory(at):
    seen = [f"You see box {random.randrange(500)} and door {random.randrange(50)}." for _ in range(21)]
    actions = [f"open box {random.randrange(500)}" for _ in range(20)]
    return Trajectory(f"Find key {at // 8}.", seen, actions, random.choice(["success", "failure"]))
for _ in range(2):
    algorithm.advantages([*map(trajectory, range(int(sys.argv[1])))])
"""


def write_rows(file: Path, count: int, *, with_images: bool = False) -> Path:
    """A task file whose rows are also conversations for SFT."""
    rng = random.Random(file.name)
    with file.open("w") as lines:
        for number in range(count):
            colour = rng.choice(COLOURS)
            prompt = f"{file.stem} {number} is {colour}. What colour is it?"
            row: dict[str, object] = {"prompt": prompt, "answer": colour}
            row["messages"] = [{"role": "user", "content": prompt}, {"role": "assistant", "content": colour}]
            if with_images:
                row["images"] = str(picture := file.with_name(f"{file.stem}-{number}.jpg"))
                Image.fromarray(np.random.default_rng(number).integers(256, size=(224, 224, 3), dtype="B")).save(
                    picture
                )
            lines.write(json.dumps(row) + "\n")
    return file


def cases(out: Path, scale: int, *, ray: bool) -> Iterator[tuple[str, str, list[str]]]:
    """Each case's name, its input in words, and Python's arguments. A later case may read what an earlier one wrote."""

    def t2spo(line: str) -> list[str]:
        return ["-m", "t2spo_ray", *shlex.split(line)]

    def rows(name: str, count: int, **options: bool) -> Path:
        file = out / f"{name}-{count}.jsonl"
        return file if file.exists() else write_rows(file, count, **options)

    model = out / "warm/warmstart"
    task = f"agent env.reward={out}/reward.py:right env.tasks.test={rows('test', 20)} wandb.mode=offline"
    few = f"{task} env.tasks.train={rows('train', 10_000)} rollout.max_reply_tokens=8 rollout.group_size=4"
    if not model.exists():
        (out / "reward.py").write_text(REWARD)
        sft = f"model.name=tiny model.tiny.layers=1 warmstart.data={rows('sft', 64)} warmstart.lr=1e-2"
        sft += " warmstart.steps=60"
        measure(t2spo(f"warmstart {few} {sft} run.dir={out}/warm"))
    few += f" model.name={model}"
    many = f"{few} env.tasks.train={rows('train', 10_000 * scale)}"
    run, played = out / f"run-{scale}", out / f"eval-{scale}"

    if scale == 1:
        yield "help", "", t2spo("--help")
        yield "refusal", "", t2spo("train agent learner.lr=fast")
    yield "doctor", "10,000 task rows", t2spo(f"doctor {many}")
    yield "start", "10,000 task rows", t2spo(f"train {many} run.rounds=1 run.dir={out}/start-{scale}")
    if ray:
        yield "ray", "10,000 task rows", t2spo(f"train {many} run.rounds=1 run.ray=true run.dir={out}/ray-{scale}")
    yield "train", "2 rounds", t2spo(f"train {few} run.rounds={2 * scale} run.dir={run}")
    yield "resume", "2 rounds", t2spo(f"train {few} run.rounds={2 * scale + 1} run.resume=true run.dir={run}")
    yield "report", "2 rounds", t2spo(f"report {run}")
    yield "eval", "80 tasks", t2spo(f"eval {model} {few} eval.split=train --tasks {80 * scale} run.dir={played}")
    yield "demos", "80 episodes", t2spo(f"demos {played} {out}/demos-{scale}.jsonl")
    yield "export", "2 rounds", t2spo(f"export {run} {out}/export-{scale} --best")
    taught = f"teacher.name={run} rollout.tasks={8 * scale} run.rounds=1 run.dir={out}/taught-{scale}"
    yield "teacher", "32 episodes", t2spo(f"train {few} {taught}")
    pictures = f"env.tasks.train={rows('pictures', 100 * scale, with_images=True)}"
    seeing = "model.name=HuggingFaceTB/SmolVLM-256M-Instruct model.processor.do_image_splitting=false"
    yield "images", "doctor, 100 pictures", t2spo(f"doctor {task} {pictures} {seeing}")
    yield "make_algorithm", "twice 64 episodes of 20 steps", ["-c", CREDIT, str(64 * scale)]
    for name in ADAPTERS:
        yield name, "20 episodes", ["-c", PLAY, name, str(20 * scale)]


def measure(arguments: list[str], *, may_fail: bool = False) -> tuple[float, float]:
    """The CPU seconds and the peak gigabytes of a Python process."""
    start = partial(subprocess.Popen, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with start([sys.executable, *arguments]) as process:
        output = "".join(process.stdout or ())
        _, status, usage = os.wait4(process.pid, 0)
    if status and not may_fail:
        sys.exit(f"{shlex.join(arguments)}\n{output}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=lambda name: Path(name).absolute(), help="a new folder")
    parser.add_argument("names", nargs="*", help="the cases to run; default: all")
    parser.add_argument("--ray", action="store_true")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    rows: dict[str, list[str]] = {}
    for scale in SCALES:
        for name, size, arguments in cases(args.out, scale, ray=args.ray):
            if name in args.names or not args.names:
                seconds, gigabytes = measure(arguments, may_fail=name == "refusal")
                rows.setdefault(name, [name, size]).append(f"{seconds:.1f} s, {gigabytes:.1f} GB")
                print(rows[name], file=sys.stderr, flush=True)
    print(table(["case", "input", "small", "100 times as large"], rows.values()))


if __name__ == "__main__":
    main()
