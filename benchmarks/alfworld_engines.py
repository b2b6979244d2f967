"""Plays the same commands on the native engine and on the real package; compares every step and the speeds.

    python -m benchmarks.alfworld_engines DATA [--steps 30] [--games N] [--processes 2]

The last line of output is JSON. The exit status is 1 if the engines differ anywhere.
"""

import argparse
import json
import random
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from envs.alfworld import AlfWorld
from envs.alfworld.expert import Expert
from envs.alfworld.generator import SPLITS
from envs.protocol import Observation
from t2spo_ray.errors import T2spoError

_NONSENSE = ("", " ", "dance", "LOOK", "go to", "look\nlook", "take caf\u00e9 1 from \x00", "help", "open sesame 1")
_DRAWS = 30


@dataclass(frozen=True)
class Play:
    observations: list[Observation]
    """After the reset, then after each command."""
    reset_seconds: float
    step_seconds: float


def script(env: AlfWorld, task: str, steps: int, seed: int) -> list[str]:
    """At most `steps` commands for a game: the expert's, random admissible ones and invalid ones.

    Steps on the real package are dear, so of several draws this keeps one that wins with the most kinds of command.
    """
    rng = random.Random(f"{seed}/{task}")
    return max((_draw(env, task, steps, rng) for _ in range(_DRAWS)), key=lambda draw: draw[0])[1]


def _draw(env: AlfWorld, task: str, steps: int, rng: random.Random) -> tuple[tuple[bool, int], list[str]]:
    observation = env.reset(task)
    expert = Expert(observation, rng)
    commands: list[str] = []
    offered: list[str] = []
    verbs = set()
    while len(commands) < steps and not observation.done:
        command, roll = expert.act(observation), rng.random()
        offered += observation.actions
        if roll < 0.1:
            command = _doubtful(command, offered, rng)
        elif roll < 0.45:
            command = _any_admissible(observation, rng)
        commands.append(command)
        verbs.add(_verb(command, observation))
        observation = env.step(command)
    return (bool(observation.success), len(verbs) + ("slice" in verbs)), commands


def _any_admissible(observation: Observation, rng: random.Random) -> str:
    """Draws the verb first, or nearly every command would be `go to`."""
    by_verb = defaultdict(list)
    for command in observation.actions:
        by_verb[command.split()[0]].append(command)
    return rng.choice(rng.choice(list(by_verb.values())))


def _doubtful(command: str, offered: list[str], rng: random.Random) -> str:
    """Nonsense, a near miss, a padded command, or one that was admissible earlier."""
    return rng.choice(
        [rng.choice(_NONSENSE), command.replace(" ", "  "), f"{command}.", f" {command}\n", rng.choice(offered)]
    )


def _verb(command: str, before: Observation) -> str:
    return command.split()[0] if command.strip() in before.actions else "invalid"


def play(env: AlfWorld, task: str, commands: list[str]) -> Play:
    start = time.perf_counter()
    first = env.reset(task)
    ready = time.perf_counter()
    rest = [env.step(command) for command in commands]
    return Play([first, *rest], ready - start, time.perf_counter() - ready)


def first_difference(commands: list[str], native: Play, real: Play) -> str | None:
    for step, (ours, theirs) in enumerate(zip(native.observations, real.observations, strict=True)):
        if ours != theirs:
            return f"after {commands[:step]}\n  native:    {ours}\n  textworld: {theirs}"
    return None


def _all_tasks(data: str) -> list[str]:
    env = AlfWorld(data)
    found = {path.parents[2].name for top in ("", "json_2.1.1/") for path in Path(data).glob(f"{top}*/*/*/*.tw-pddl")}
    return [task for split in sorted(found) or SPLITS for task in env.tasks(split)]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="the folder that holds json_2.1.1, or `generated`")
    parser.add_argument("--steps", type=int, default=30, help="the most steps in a game")
    parser.add_argument("--games", type=int, help="play a sample of this size rather than every game")
    parser.add_argument("--skip", type=int, default=0, help="resume a run that stopped after this many games")
    parser.add_argument("--processes", type=int, default=2, help="games played at once on the real package")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if min(args.steps, args.processes, 1 if args.games is None else args.games) < 1:
        parser.error("--steps, --games and --processes must be 1 or more")

    tasks = _all_tasks(args.data)
    random.Random(args.seed).shuffle(tasks)
    tasks = tasks[: args.games]
    if not 0 <= args.skip < len(tasks):
        parser.error(f"--skip must be from 0 to {len(tasks) - 1}")
    tasks = tasks[args.skip :]

    def play_both(task: str) -> tuple[str, list[str], Play, Play]:
        native, real = AlfWorld(args.data), AlfWorld(args.data, "textworld", processes=args.processes)
        commands = script(native, task, args.steps, args.seed)
        try:
            return task, commands, play(native, task, commands), play(real, task, commands)
        finally:
            real.close()

    verbs: Counter[str] = Counter()
    seconds: dict[str, float] = defaultdict(float)
    wins = mismatches = 0
    with ThreadPoolExecutor(args.processes) as threads:
        for done, (task, commands, native, real) in enumerate(threads.map(play_both, tasks), 1):
            verbs.update(map(_verb, commands, real.observations))
            wins += bool(real.observations[-1].success)
            seconds["native"] += native.step_seconds
            seconds["textworld"] += real.step_seconds
            seconds["textworld reset"] += real.reset_seconds
            if difference := first_difference(commands, native, real):
                mismatches += 1
                print(f"MISMATCH in {task} {difference}", flush=True)
            if done % 10 == 0:
                print(f"{done}/{len(tasks)} games, {verbs.total()} steps, {mismatches} mismatches", flush=True)

    steps = verbs.total()
    ours, theirs = steps / seconds["native"], steps / seconds["textworld"]
    print(f"native {ours:,.0f} steps/s, textworld {theirs:.2f} steps/s a process, ratio {ours / theirs:,.0f}")
    summary = {
        "games": len(tasks),
        "steps": steps,
        "wins": wins,
        "mismatches": mismatches,
        "native_steps_per_s": round(ours),
        "textworld_steps_per_s": round(theirs, 2),
        "ratio": round(ours / theirs),
        "textworld_reset_s": round(seconds["textworld reset"] / len(tasks), 2),
        "commands": dict(verbs.most_common()),
    }
    print(json.dumps(summary))
    return 1 if mismatches else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except T2spoError as error:
        sys.exit(str(error))
