"""Episodes on disk: Parquet, with one row for each step."""

import io
from dataclasses import asdict, fields
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from t2spo_ray.errors import DataError
from t2spo_ray.types import Assignment, CutOff, Episode, Estimates, Reply, Step

FORMAT_KEY, FORMAT = b"t2spo.episodes.format", b"1"
SCHEMA = pa.schema(
    {
        "task": pa.string(),
        "round": pa.int32(),
        "group": pa.int32(),
        "member": pa.int32(),
        "seed": pa.int64(),
        "temperature": pa.float64(),
        "held_out": pa.bool_(),
        "ending": pa.string(),
        "score": pa.float64(),
        "task_type": pa.string(),
        "cut_off_state": pa.list_(pa.string()),
        "cut_off_prompt_ids": pa.list_(pa.int32()),
        "step": pa.int32(),
        "observation": pa.string(),
        "state": pa.list_(pa.string()),
        "actions": pa.list_(pa.string()),
        "reply": pa.string(),
        "action": pa.string(),
        "next_observation": pa.string(),
        "malformed": pa.bool_(),
        "admissible": pa.bool_(),
        "version": pa.int32(),
        "prompt_ids": pa.list_(pa.int32()),
        "reply_ids": pa.list_(pa.int32()),
        "logprobs": pa.list_(pa.float32()),
        "allowed": pa.list_(pa.list_(pa.int32())),
        "distance": pa.float64(),
        "mask": pa.bool_(),
        "credit": pa.float64(),
        "note": pa.string(),
    },
    metadata={FORMAT_KEY: FORMAT},
)


def encode_episodes(episodes: list[Episode], scores: Estimates) -> bytes:
    """The content of a Parquet file that holds these episodes and their estimates."""
    rows = []
    for episode in episodes:
        shared = asdict(episode.assignment) | {"ending": episode.ending, "score": episode.score}
        shared["task_type"] = episode.task_type
        after = [step.observation for step in episode.steps[1:]] + [episode.final_observation]
        rows += [
            {
                **shared,
                "step": index,
                "observation": step.observation,
                "state": step.state,
                "actions": step.actions,
                "reply": step.text,
                "action": step.action,
                "next_observation": after[index],
                "malformed": step.malformed,
                "admissible": step.admissible,
                "version": step.version,
                "prompt_ids": step.prompt,
                "reply_ids": step.reply.ids,
                "logprobs": step.reply.logprobs,
                "allowed": step.reply.allowed,
            }
            for index, step in enumerate(episode.steps)
        ]
        if episode.cut_off:
            rows[-1].update(cut_off_state=episode.cut_off.state, cut_off_prompt_ids=episode.cut_off.prompt)
    for name, values in vars(scores).items():
        for row, value in zip(rows, values.tolist(), strict=True):
            row[name] = value
    pq.write_table(pa.Table.from_pylist(rows, SCHEMA), content := io.BytesIO(), compression="zstd")
    return content.getvalue()


def read_episodes(file: Path | bytes, origin: str = "") -> tuple[list[Episode], Estimates]:
    """The episodes and estimates in a file, given by its path, or by its content and a name for errors."""
    table = read_steps(file, origin)
    groups = groupby(table.to_pylist(), key=lambda row: (row["group"], row["member"]))
    distance, mask, credit, note = (table[field.name].to_numpy() for field in fields(Estimates))
    return [_episode([*rows]) for _, rows in groups], Estimates(distance, mask, credit, note.astype(str))


def read_steps(file: Path | bytes, origin: str = "", columns: list[str] | None = None) -> pa.Table:
    """The file's table, with a row for each step: all its columns, or those named."""
    try:
        with pq.ParquetFile(io.BytesIO(file) if isinstance(file, bytes) else file) as parquet:
            if (found := (parquet.schema_arrow.metadata or {}).get(FORMAT_KEY, b"none")) != FORMAT:
                raise DataError(
                    f"{origin or file!s} has episode format {found.decode()}, and this release reads {FORMAT.decode()}"
                )
            return parquet.read(columns)
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"cannot read the episode file {origin or file!s}: {error}") from error


def _episode(rows: list[dict[str, Any]]) -> Episode:
    steps = [
        Step(
            observation=row["observation"],
            state=tuple(row["state"]),
            prompt=np.array(row["prompt_ids"], np.int32),
            reply=Reply(np.array(row["reply_ids"], np.int32), np.array(row["logprobs"], np.float32), row["allowed"]),
            text=row["reply"],
            action=row["action"],
            malformed=row["malformed"],
            admissible=row["admissible"],
            version=row["version"],
            actions=tuple(row["actions"]),
        )
        for row in rows
    ]
    last, cut_off = rows[-1], None
    if last["cut_off_state"]:
        cut_off = CutOff(tuple(last["cut_off_state"]), np.array(last["cut_off_prompt_ids"], np.int32))
    assignment = Assignment(**{field.name: last[field.name] for field in fields(Assignment)})
    return Episode(
        assignment, steps, last["ending"], last["next_observation"], last["score"], last["task_type"], cut_off
    )
