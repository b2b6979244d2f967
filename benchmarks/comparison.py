"""Tunes every algorithm alike, trains it over seeds, studies the runs, and writes the tables of docs/results.md.

    python -m benchmarks.comparison OUT RECORDED [--jobs 2]

RECORDED is a file of episodes on real games, for the estimator's study. Finished runs in OUT are kept, so the command
can be stopped and given again. Tuning has its own seed, its own games and its own held-out split.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from benchmarks.runs import require_success, rounds, start
from t2spo_ray.cli import studies
from t2spo_ray.config.loading import load_config
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.studies.compare import arms, plot, summary
from t2spo_ray.studies.tables import table

PAGE = Path(__file__).parents[1] / "docs/results.md"
TUNING_SEED, TUNING = 100, ["env.generator.seed=1", "eval.split=valid_unseen"]
SEEDS = {"grpo": 5, "gigpo": 5, "t2spo": 5, "ppo": 3, "t2spo-ppo": 3}
CREDIT = [f"credit.weight=1 credit.gate_by={gate}" for gate in ("constant", "skill", "spread")] + ["credit.weight=0.1"]
TRIALS = {
    "grpo": ["learner.lr=2.5e-4", "learner.lr=5e-4", "learner.lr=1e-3", "algorithm.normalize_over=steps"],
    "gigpo": [*(f"algorithm.gigpo.weight={weight}" for weight in (0.3, 1, 3)), "learner.lr=2.5e-4"],
    "t2spo": CREDIT,
    "ppo": [
        "algorithm.ppo.critic_lr=3e-3",
        "algorithm.ppo.critic_lr=1e-2",
        "algorithm.ppo.lam=0.7",
        "learner.lr=2.5e-4",
    ],
    "t2spo-ppo": CREDIT,
}
UNTUNED = {
    "t2spo, as published": ("t2spo", "credit.weight=1", 3),
    "t2spo, centred": ("examples/centred_credit.py:advantage", "credit.weight=1", 3),
}
STATES = [
    "estimator.state_fields=[task,deeds,observation]",
    "estimator.state_fields=[task,observation]",
    "estimator.state_fields=[task,window,observation]",
    "estimator.state_fields=[task,deeds]",
    "estimator.counters=after_svd",
    "estimator.svd_dims=16",
]


def warm(out: Path, seed: int) -> None:
    command = [sys.executable, "-m", "t2spo_ray", "warmstart", "study", f"run.seed={seed}", "run.resume=true"]
    if not (out / f"warm-{seed}/warmstart").exists():
        command += [f"run.dir={out}/warm-{seed}", *(TUNING if seed == TUNING_SEED else ())]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def train(out: Path, name: str, settings: str, seed: int) -> Path:
    arguments = [f"algorithm.name={name}", *settings.split(), *(TUNING if seed == TUNING_SEED else ())]
    arguments += [f"run.seed={seed}", f"model.name={out}/warm-{seed}/warmstart", "warmstart.steps=0"]
    folder = out / re.sub(r"[^\w.]+", "-", f"{name} {settings} seed {seed}")
    if len(rounds(folder)) <= load_config("study", arguments).run.rounds:
        require_success(start(folder, ["study", *arguments, "run.resume=true"]), folder)
    print(
        folder.name, [round(line["eval/success"], 2) for line in rounds(folder) if "eval/success" in line], flush=True
    )
    return folder


def area(folder: Path) -> float:
    return float(arms([RunFolder(folder)])[0].area[0])


def audit(name: str, folders: Iterable[Path]) -> list[object]:
    lines = [line for folder in folders for line in rounds(folder) if "estimator/error" in line]
    keys = ["estimator/error", "estimator/error_step_only", "estimator/error_constant", "credit/mean_abs"]
    return [
        name,
        *(f"{sum(line[key] for line in lines) / len(lines):.2f}" for key in [*keys, "policy/outcome_mean_abs"]),
    ]


def states(sources: dict[str, list[str]]) -> str:
    def error(source: list[str], setting: str) -> str:
        return re.findall(r"\| mini-pfn +\| (.*?) +\|", studies.estimator(source, [setting], [1024], 3))[0]

    return table(
        ["setting", *sources], [[each, *(error(source, each) for source in sources.values())] for each in STATES]
    )


def fill(name: str, content: str) -> None:
    before, mark, rest = PAGE.read_text().partition(f"<!-- {name} -->\n")
    PAGE.write_text(f"{before}{mark}{content}\n{rest[rest.index('<!-- end -->') :]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=lambda name: Path(name).absolute())
    parser.add_argument("recorded")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    with ThreadPoolExecutor(args.jobs) as pool:
        [*pool.map(lambda seed: warm(args.out, seed), [TUNING_SEED, *range(max(SEEDS.values()))])]
        trials = [(name, settings) for name in TRIALS for settings in TRIALS[name]]
        tried = pool.map(lambda trial: train(args.out, trial[0], trial[1], TUNING_SEED), trials)
        areas = dict(zip(trials, map(area, tried), strict=True))
        best = {name: max(TRIALS[name], key=lambda settings: areas[name, settings]) for name in TRIALS}
        plan = {name: (name, best[name], SEEDS[name]) for name in SEEDS} | UNTUNED
        started = {
            label: [pool.submit(train, args.out, name, settings, seed) for seed in range(seeds)]
            for label, (name, settings, seeds) in plan.items()
        }
        runs = {label: [run.result() for run in each] for label, each in started.items()}

    rows = [[*trial, f"{areas[trial]:.1%}", "chosen" * (best[trial[0]] == trial[1])] for trial in trials]
    fill("tuning", table(["algorithm", "trial", "area under the curve", ""], rows))
    found = [replace(arms([*map(RunFolder, folders)])[0], name=label) for label, folders in runs.items()]
    plot(found, PAGE.with_suffix(".svg"))
    fill("comparison", summary(found))
    header = ["algorithm", "error", "step only", "constant", "size of credit", "size of the outcome advantage"]
    fill("audit", table(header, [audit(name, runs[name]) for name in runs if "t2spo" in name]))
    fill("separation", studies.credit([*map(str, runs["t2spo"])], []))
    fill("estimator", studies.estimator([args.recorded], [], [256, 1024, 4096], 3))
    tuned = [str(train(args.out, "grpo", best["grpo"], TUNING_SEED))]
    fill("states", states({"scripted, real games": [args.recorded], "GRPO's tuning run": tuned}))


if __name__ == "__main__":
    main()
