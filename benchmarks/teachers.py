"""Learning from a teacher, from rewards, and from both, on the README's SQL task.

    python -m benchmarks.teachers OUT

From the project's root. The teachers are copies of the student's start, after SFT on a script's queries. The flawed one
looks bosses up in the outdated table, and so fails half of the questions. Finished runs in OUT are kept.
"""

import csv
import json
import os
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.comparison import Run, evaluation_seconds, warm_start
from examples.sql.make_data import HERE, QUESTIONS, conversation
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.studies.compare import Arm
from t2spo_ray.studies.tables import table

RECIPE = "benchmarks/sql.yaml"
SEEDS = range(3)
STAFF_TABLE = 2
TEAM_TABLES = {"right": {"city": 1, "boss": 1}, "flawed": {"city": 1, "boss": 2}}
"""By teacher, the table that it uses for each kind of question. `staff2` and `teams1` are up to date."""
ARMS = {
    "grpo": "grpo",
    "t2spo-gae": "t2spo-gae",
    "distill": "distill teacher.name={right}",
    "both": "t2spo-gae teacher.name={right}",
    "distill, flawed teacher": "distill teacher.name={flawed}",
    "both, flawed teacher": "t2spo-gae teacher.name={flawed}",
}


def train_teacher(out: Path, name: str) -> Path:
    """The folder of a teacher's model. It is trained on the people of the training questions."""
    with (HERE / "train.csv").open() as file:
        people = sorted({row["prompt"].split()[-1].rstrip("?") for row in csv.DictReader(file)})
    with closing(sqlite3.connect(HERE / "company.db")) as db:
        tables = TEAM_TABLES[name]
        rows = [conversation(db, kind, person, STAFF_TABLE, tables[kind]) for person in people for kind in QUESTIONS]
    data = out / f"{name}.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    start = warm_start(out / "warm", RECIPE, [])
    return warm_start(out / name, RECIPE, [f"model.name={start}", f"warmstart.data={data}", "warmstart.steps=16"])


def main(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    teachers = {name: train_teacher(out, name) for name in TEAM_TABLES}
    runs = {name: [Run(out, RECIPE, (), arm.format(**teachers), seed) for seed in SEEDS] for name, arm in ARMS.items()}
    success = {name: np.mean([[*run.curve().values()] for run in own], axis=0) for name, own in runs.items()}
    episodes = np.array([*runs["grpo"][0].curve()], float)
    level = success["grpo"][-1]
    rows = []
    for name, own in runs.items():
        seconds = np.mean([evaluation_seconds(RunFolder(run.place)) for run in own], axis=0)
        needed = (Arm(name, [0], spent, success[name][None]).needed(level) for spent in (episodes, seconds))
        finals = ", ".join(f"{100 * run.curve()[episodes[-1]]:.0f}" for run in own)
        reached = (f"{each[0]:.0f}" if each else "never" for each in needed)
        rows.append([name, *(f"{each:.0%}" for each in success[name][1:]), finals, *reached])
    header = [
        "arm",
        *(f"after {count:.0f}" for count in episodes[1:]),
        "by seed",
        f"episodes to {level:.0%}",
        "seconds",
    ]
    print(table(header, rows))


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    main(Path(sys.argv[1]).absolute())
