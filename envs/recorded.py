"""Recorded episodes, with their states worded anew: from a run folder, an episode file, or JSON lines."""

import json
import lzma
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from envs.prompter import Prompter, view_state
from envs.protocol import Observation, Turn
from t2spo_ray.errors import DataError
from t2spo_ray.runs.episode_file import read_episodes
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.types import NO_REPLY, Assignment, Episode, text_step

TRAINING_SPLITS = ("train", "valid_train")
HELD_OUT_SPLITS = ("test", "valid", "validation", "valid_seen", "valid_unseen")
FORM = '{"game": ID, "success": true, "steps": [{"obs": TEXT, "action": TEXT}, ...]}'


def recorded(source: str) -> Iterator[Episode]:
    """The episodes of a source, newest first. Of a run folder, only the training episodes."""
    if source.lower().endswith((".jsonl", ".jsonl.xz")):
        yield from reversed(_from_lines(Path(source).expanduser()))
    elif source.lower().endswith(".parquet"):
        yield from reversed(read_episodes(Path(source).expanduser())[0])
    elif rounds := (run := RunFolder(source)).played("train"):
        for round in reversed(rounds):
            yield from reversed(read_episodes(*run.episode_file("train", round))[0])
    else:
        raise DataError(f"{source} is no run folder with training episodes, and no .parquet, .jsonl or .jsonl.xz file")


def with_states(episode: Episode, prompter: Prompter, fields: Sequence[str]) -> Episode:
    """The episode with these fields as its steps' states, and without its tokens."""
    turns = [Turn(step.observation, step.action, step.actions) for step in episode.steps]
    steps = []
    for at, step in enumerate(episode.steps):
        view = view_state(
            prompter, turns[:at], Observation(step.observation, [*step.actions], goal=episode.goal), fields
        )
        steps.append(step.changed(**vars(view), prompt=NO_REPLY.ids, reply=NO_REPLY, text=""))
    return replace(episode, steps=steps, cut_off=None, goal=episode.goal or prompter.task(turns[0].observation))


def _from_lines(file: Path) -> list[Episode]:
    try:
        with (lzma.open if file.suffix.lower() == ".xz" else open)(file, "rt", encoding="utf-8-sig") as lines:
            return [_from_record(line, f"{file}, line {at}") for at, line in enumerate(lines, 1) if line.strip()]
    except (OSError, EOFError, lzma.LZMAError, UnicodeError) as error:
        raise DataError(f"cannot read {file}: {error}") from error


def _from_record(line: str, origin: str) -> Episode:
    try:
        record = json.loads(line)
        task = record["game"]
        won = record["success"]
        turns = [(at["obs"], at["action"]) for at in record["steps"]]
        texts = [task, *(text for turn in turns for text in turn)]
        if not (turns and isinstance(won, bool) and all(isinstance(text, str) for text in texts)):
            raise TypeError("a value has another type, or there are no steps")
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{origin} is not of the form {FORM}: {error!r}") from error
    steps = [text_step(seen, (), action=action) for seen, action in turns]
    split = str(record.get("split") or "train").strip().lower()
    if split not in TRAINING_SPLITS + HELD_OUT_SPLITS:
        raise DataError(f"{origin} has the split {split!r}. Use one of: {', '.join(TRAINING_SPLITS + HELD_OUT_SPLITS)}")
    assignment = Assignment(task, 0, 0, 0, 0, 1.0, held_out=split not in TRAINING_SPLITS)
    return Episode(assignment, steps, "success" if won else "failure", "", float(won))
