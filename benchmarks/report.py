"""How long the report of a paper-scale run takes to write, and to open in headless Chromium.

    python -m benchmarks.report

The run is made up: 150 rounds of 128 episodes of 50 steps, with 200 characters of observation and 500 of reply.
"""

import json
import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from playwright.sync_api import sync_playwright

from t2spo_ray.config import Config
from t2spo_ray.method.credit import score_episodes
from t2spo_ray.monitoring.report import write_report
from t2spo_ray.runs.episode_file import encode_episodes
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.types import NO_REPLY, Assignment, Episode, Step


def made_up(folder: str) -> None:
    (run := RunFolder(folder)).describe(config := Config(), {})
    rng = np.random.default_rng(0)
    steps = [
        Step(rng.bytes(100).hex(" ", 3)[:200], (), NO_REPLY.ids, NO_REPLY, "think so. " * 50, "look", False, True, 0)
        for _ in range(50)
    ]
    episodes = [Episode(Assignment("a task", 1, *divmod(at, 8), 0, 1.0), steps, "success", "") for at in range(128)]
    content = encode_episodes(episodes, score_episodes(episodes, rng.uniform(1, 50, 6400), config.credit))
    for round in range(1, 151):
        run.store.write(run.episodes("train", round), content)
        run.append_metrics({"round": round, "train/success": round / 150})


def main() -> None:
    with TemporaryDirectory() as folder, sync_playwright() as playwright:
        made_up(folder)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        began = time.perf_counter()
        file = Path(write_report([folder]))
        written = time.perf_counter()
        page.goto(file.as_uri())
        page.locator("article li").last.wait_for()
        found = {"write": written - began, "open": time.perf_counter() - written, "mb": file.stat().st_size / 1e6}
    print(json.dumps({key: round(value, 2) for key, value in found.items()}))


if __name__ == "__main__":
    main()
