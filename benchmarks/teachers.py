"""Learning from a teacher, from rewards, and from both, on the README's SQL task.

    python -m benchmarks.teachers OUT

From the project's root. The student and the teachers are the task's warm start, after SFT on a script's queries. The
student mostly picks the outdated tables, so it seldom earns a reward. The flawed teacher looks bosses up in the
outdated table, and so fails half of the questions. Finished runs in OUT are kept.
"""

import csv
import json
import os
import random
import sqlite3
import sys
from contextlib import closing
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.comparison import Run, from_warm_start, training_seconds, warm_start
from examples.sql.make_data import HERE, conversation
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.studies.tables import table

RECIPE = "benchmarks/sql.yaml"
SEEDS = range(3)
SETTINGS = "learner.lr=2e-4"
CHANCES: dict[str, dict[str, tuple[float, float]]] = {
    "student": {"city": (0.3, 0.3), "boss": (0.3, 0.3)},
    "right": {"city": (1, 1), "boss": (1, 1)},
    "flawed": {"city": (1, 1), "boss": (1, 0)},
}
"""By model and question, the chances that its script picks the up-to-date table: `staff2`, and then `teams1`."""
ARMS = {
    "grpo": "grpo run.rounds=12",
    "t2spo-gae": "t2spo-gae run.rounds=12",
    "distill": "distill teacher.name={right} run.rounds=4",
    "both": "t2spo-gae teacher.name={right} run.rounds=4",
    "both, flawed teacher": "t2spo-gae teacher.name={flawed} teacher.fade_rounds=2",
}


def fine_tuned(out: Path, name: str) -> Path:
    """The folder of one of the models. It is trained on the people of the training questions."""
    with (HERE / "train.csv").open() as file:
        people = sorted({row["prompt"].split()[-1].rstrip("?") for row in csv.DictReader(file)})
    rng = random.Random(0)
    data = out / f"{name}.jsonl"
    with closing(sqlite3.connect(HERE / "company.db")) as db, data.open("w") as lines:
        for person, (question, (staff, teams)) in product(people, CHANCES[name].items()):
            tables = 2 if rng.random() < staff else 1, 1 if rng.random() < teams else 2
            lines.write(json.dumps(conversation(db, question, person, *tables)) + "\n")
    start = warm_start(out / "warm", RECIPE, [])
    return warm_start(out / name, RECIPE, [f"model.name={start}", f"warmstart.data={data}", "warmstart.steps=16"])


def runs_of(out: Path, arm: str) -> list[Run]:
    models = {name: fine_tuned(out, name) for name in CHANCES}
    settings = (SETTINGS, *from_warm_start(models["student"]))
    return [Run(out / "teachers", RECIPE, settings, ARMS[arm].format(**models), seed) for seed in SEEDS]


def main(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    runs = {arm: runs_of(out, arm) for arm in ARMS}
    success = {arm: np.mean([[*run.curve().values()] for run in own], axis=0) for arm, own in runs.items()}
    episodes = np.array([*runs["grpo"][0].curve()], float)
    rows = []
    for arm, own in runs.items():
        seconds = np.mean([training_seconds(RunFolder(run.place)) for run in own], axis=0)
        points = [f"{each:.0%}" for each in success[arm][1:]] + [""] * (len(episodes) - len(success[arm]))
        finals = ", ".join(f"{100 * [*run.curve().values()][-1]:.0f}" for run in own)
        rows.append([arm, *points, finals, f"{np.diff(seconds).mean():.0f}"])
    header = ["after episodes", *(f"{count:.0f}" for count in episodes[1:]), "last, by seed"]
    print(table([*header, "seconds a round"], rows))


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    main(Path(sys.argv[1]).absolute())
