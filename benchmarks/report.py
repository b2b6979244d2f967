"""How long the report of a paper-scale run takes to write, and to open in headless Chromium.

    python -m benchmarks.report

The run is made up: 150 rounds of 128 episodes of 50 steps, with 200 characters of observation and 500 of reply.
It is of `t2spo-graph`, and no text or state comes twice, which makes the largest graph and the most text to draw.
"""

import json
import shutil
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from playwright.sync_api import sync_playwright

from t2spo_ray.config import AlgorithmConfig, Config
from t2spo_ray.method.registry import load_algorithm
from t2spo_ray.monitoring.report import write_report
from t2spo_ray.runs.episode_file import encode_steps, step_table
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.types import NO_REPLY, Assignment, Batch, Episode, Estimates, Prior, Step


def made_up(folder: str) -> None:
    config = Config(algorithm=AlgorithmConfig(name="t2spo-graph"))
    (run := RunFolder(folder)).describe(config, {})
    rng = np.random.default_rng(0)

    def text(length: int) -> str:
        return rng.bytes(length).hex(" ", 3)[:length]

    def episode(group: int, member: int) -> Episode:
        steps = [Step(text(200), (), NO_REPLY.ids, NO_REPLY, text(500), "look", False, True, 0) for _ in range(50)]
        return Episode(
            Assignment("a task", 1, group, member, 0, 1.0), steps, "truncated" if member % 2 else "success", ""
        )

    episodes = [episode(*divmod(at, 8)) for at in range(128)]
    predicted = rng.uniform(0, 0.1, (128, 51))
    predicted[::2, -1] = 0  # after a success
    estimates = replace(Estimates.none(episodes), prior=Prior(predicted[:, :-1].ravel(), predicted[:, 1:].ravel(), 1))
    trained = load_algorithm(config.algorithm).advantages(Batch(episodes, estimates))
    assert trained.credit is not None
    content = encode_steps(step_table(episodes), replace(estimates, credit=trained.credit), trained.per_step)
    for round in range(1, 151):
        run.store.write(run.episodes("train", round), content)
        run.append_metrics({"round": round, "train/success": round / 150, "estimator/trust": 1})


def main() -> None:
    with TemporaryDirectory() as folder, sync_playwright() as playwright:
        made_up(folder)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        began = time.perf_counter()
        file = Path(write_report([folder]))
        written = time.perf_counter()
        page.goto(file.as_uri())
        page.locator(".step").last.wait_for()
        page.locator("#graph .prior").last.wait_for()
        found = {"write": written - began, "open": time.perf_counter() - written, "mb": file.stat().st_size / 1e6}
    print(json.dumps({key: round(value, 2) for key, value in found.items()}))


if __name__ == "__main__":
    main()
