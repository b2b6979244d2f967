"""`t2spo demos`."""

import json
import re
import shlex
from collections import defaultdict
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from t2spo_ray.errors import ConfigError, DataError
from t2spo_ray.pictures import Picture
from t2spo_ray.runs.episode_file import read_steps, stored_pictures
from t2spo_ray.runs.folder import EVALUATION, RunFolder
from t2spo_ray.runs.store.local import reporting

COLUMNS = ["task", "round", "step", "ending", "score", "states_success", "error", "conversations", "image_data"]
PICTURE_KEY = re.compile(r'(?<="image_url": \{"url": ")\w+')


def demos(location: str, out: Path, per_task: int, min_score: float | None) -> str:
    """Write each task's best episodes as conversations, and return what to tell the user."""
    run = RunFolder(location)
    config = run.required_config()
    if out.suffix != ".jsonl" or out.exists():
        raise ConfigError(f"{out} must be a new file whose name ends in .jsonl. None is ever overwritten")
    phase = "eval" if EVALUATION in (run.manifest() or {}) else "train"
    if phase == "eval" and config.held_out_split != config.env.split:
        raise ConfigError(
            f"{run} was played on {config.held_out_split}, and training on that would spoil its scores. "
            f"Run `t2spo eval` again with eval.split={config.env.split}"
        )
    best: dict[str, list[dict[str, Any]]] = defaultdict(list)
    played = 0
    for round in run.played(phase):
        steps = read_steps(*run.episode_file(phase, round), COLUMNS)
        pictures = stored_pictures(steps)
        for episode in steps.filter(pc.is_valid(steps["conversations"])).drop_columns("image_data").to_pylist():
            played += 1
            if _is_good(episode, min_score) and (lines := _lines(episode, pictures)):
                rivals = {each["lines"]: each for each in [*best[episode["task"]], episode | {"lines": lines}]}
                best[episode["task"]] = sorted(rivals.values(), key=_rank, reverse=True)[:per_task]
    if not played:
        raise DataError(
            f"{run} has no episodes with their conversations, which releases before 0.4.0 did not keep. "
            f"Play some with `t2spo eval` and eval.split={config.env.split}"
        )
    chosen = [episode for episodes in best.values() for episode in episodes]
    if not chosen:
        raise ConfigError(
            f"none of the {played} episodes is {'a success' if min_score is None else 'that good'} with a well-formed "
            "reply. Give a --min-score that some reach, or play with a stronger model or more eval.samples"
        )
    with reporting(out):
        out.write_text("".join(episode["lines"] for episode in chosen))
    scores = [episode["score"] for episode in chosen]
    return (
        f"wrote {len(chosen)} of {played} episodes, on {len(best)} tasks and with scores from {min(scores):g} to "
        f"{max(scores):g}. Train on them with {shlex.quote(f'warmstart.data={out}')}"
    )


def _is_good(episode: dict[str, Any], min_score: float | None) -> bool:
    if episode["error"]:
        return False
    if min_score is not None:
        return episode["score"] >= min_score
    return episode["ending"] == "success" or not episode["states_success"]


def _lines(episode: dict[str, Any], pictures: dict[str, Picture]) -> str:
    """The episode's conversations that have a reply to learn from, with their pictures inline."""
    text = PICTURE_KEY.sub(
        lambda key: pictures[key[0]].url() if key[0] in pictures else key[0], episode["conversations"]
    )
    lines = text.splitlines(keepends=True)
    return "".join(line for line in lines if any(each.get("weight") for each in json.loads(line)["messages"]))


def _rank(episode: dict[str, Any]) -> tuple[float, ...]:
    """Better is a success, then a higher score, then fewer steps, then a later round."""
    return episode["ending"] == "success", episode["score"], -episode["step"], episode["round"]
