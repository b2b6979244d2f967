"""Episodes on disk: Parquet, with one row for each step."""

import io
import json
from collections.abc import Iterable
from dataclasses import asdict, fields
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from t2spo_ray.errors import DataError
from t2spo_ray.pictures import Picture
from t2spo_ray.prompt import ImageSpan, Prompt, SharedPrompt
from t2spo_ray.types import (
    NO_REPLY,
    Advantages,
    Assignment,
    CutOff,
    Episode,
    Estimates,
    Reply,
    StateView,
    Step,
)

FORMAT_KEY = b"t2spo.episodes.format"
FORMAT = b"4"
FAULTS_KEY = b"t2spo.episodes.faults"
"""In the schema's metadata: the episodes that could not be played, which have no rows, as JSON."""
READABLE = (b"1", b"2", b"3", FORMAT)
TOKEN_COLUMNS = (
    "prompt_added",
    "prompt_kept",
    "prompt_from",
    "prompt_images",
    "reply_ids",
    "logprobs",
    "allowed",
    "masks",
    "mask_index",
    "conversations",
)
STEP_FIELDS = {field.name for field in fields(Step)} - {"prompt", "reply", "text", "rejected", "images"}
EPISODE_FIELDS = ("ending", "score", "task_type", "goal", "states_success")
"""The fields of a step and of its episode that each row has as they are, under their own names."""
ESTIMATES = ("distance", "mask", "credit", "note")
SPANS = pa.list_(pa.struct({"start": pa.int32(), "end": pa.int32(), "image": pa.string()}))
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
        "prompt_added": pa.list_(pa.int32()),
        "prompt_kept": pa.int32(),
        "prompt_from": pa.int32(),
        "reply_ids": pa.list_(pa.int32()),
        "logprobs": pa.list_(pa.float32()),
        "allowed": pa.list_(pa.list_(pa.int32())),
        "masks": pa.list_(pa.binary()),
        "mask_index": pa.list_(pa.int32()),
        "distance": pa.float64(),
        "mask": pa.bool_(),
        "credit": pa.float64(),
        "note": pa.string(),
        "goal": pa.string(),
        "deeds": pa.list_(pa.string()),
        "key": pa.string(),
        "reward": pa.float64(),
        "final": pa.struct(
            {name: pa.list_(pa.string()) for name in ("state", "actions", "deeds")} | {"key": pa.string()}
        ),
        "prior": pa.float64(),
        "advantage": pa.float64(),
        "state_value": pa.float64(),
        "action_value": pa.float64(),
        "reply_cut": pa.bool_(),
        "overflowed": pa.bool_(),
        "error": pa.string(),
        "info": pa.map_(pa.string(), pa.float64()),
        "token_advantages": pa.list_(pa.float32()),
        "states_success": pa.bool_(),
        "terms": pa.map_(pa.string(), pa.float64()),
        "gae": pa.float64(),
        "gae_decay": pa.float64(),
        "images": pa.list_(pa.string()),
        "final_images": pa.list_(pa.string()),
        "prompt_images": SPANS,
        "cut_off_images": SPANS,
        "image_data": pa.list_(pa.binary()),
        "conversations": pa.large_string(),
    },
    metadata={FORMAT_KEY: FORMAT},
)


def step_table(
    episodes: list[Episode], estimates: Estimates | None = None, advantages: Advantages | None = None
) -> pa.Table:
    """The table of an episode file: a row for each step, with any estimates and advantages."""
    estimates = estimates or Estimates.none(episodes)
    numbers: dict[str, Any] = {name: getattr(estimates, name) for name in ESTIMATES} | {
        "prior": estimates.prior and estimates.prior.before,
        "token_advantages": advantages and advantages.per_token,
        "advantage": advantages and advantages.per_step,
        "state_value": advantages and advantages.state_values,
        "action_value": advantages and advantages.action_values,
        "gae": advantages and advantages.gae,
        "gae_decay": advantages and advantages.gae_decay,
    }
    if advantages and advantages.terms:
        by_step = np.column_stack([*advantages.terms.values()]).tolist()
        numbers["terms"] = [[*zip(advantages.terms, row, strict=True)] for row in by_step]
    faults = [asdict(episode.assignment) | {"fault": episode.fault} for episode in episodes if episode.fault]
    table = _played([episode for episode in episodes if not episode.fault])
    for name, values in numbers.items():
        if values is not None:
            field = SCHEMA.field(name)
            table = table.set_column(SCHEMA.get_field_index(name), field, pa.array(values, field.type))
    return table.replace_schema_metadata({FORMAT_KEY: FORMAT, FAULTS_KEY: json.dumps(faults)})


def encode_steps(table: pa.Table) -> bytes:
    """The content of the episode file that holds a `step_table`."""
    content = io.BytesIO()
    pq.write_table(table, content, compression="zstd")
    return content.getvalue()


def _played(episodes: list[Episode]) -> pa.Table:
    """A row for each step, with nothing yet in the columns of the estimates and the advantages."""
    rows = []
    pictures = _PictureColumn()
    for episode in episodes:
        shared = asdict(episode.assignment) | {name: getattr(episode, name) for name in EPISODE_FIELDS}
        after = [step.observation for step in episode.steps[1:]] + [episode.final_observation]
        places = {step.shared_prompt: index for index, step in enumerate(episode.steps)}
        rows += [
            {
                **shared,
                "step": index,
                **{name: getattr(step, name) for name in STEP_FIELDS},
                "reply": step.text,
                "next_observation": after[index],
                **_prompt_columns(step.shared_prompt, places, pictures),
                "reply_ids": step.reply.ids,
                "logprobs": step.reply.logprobs,
                **_mask_columns(step.reply),
                "images": [*map(pictures.key, step.images)],
                "image_data": pictures.new(),
            }
            for index, step in enumerate(episode.steps)
        ]
        rows[-1]["overflowed"] = episode.overflowed
        rows[-1]["error"] = episode.error or None
        rows[-1]["conversations"] = episode.conversations or None
        rows[-1]["info"] = [*episode.info.items()]
        if episode.ending == "truncated":
            rows[-1]["final"] = vars(episode.final)
        if episode.cut_off:
            rows[-1].update(cut_off_state=episode.cut_off.state, cut_off_prompt_ids=episode.cut_off.prompt.ids)
            rows[-1]["cut_off_images"] = pictures.spans(episode.cut_off.prompt)
        rows[-1]["final_images"] = [*map(pictures.key, episode.final_images)]
        rows[-1]["image_data"] += pictures.new()
    return pa.Table.from_pylist(rows, SCHEMA)


class _PictureColumn:
    """Rows name pictures by their keys. A picture's bytes are in `image_data` of the first row that names it."""

    def __init__(self) -> None:
        self._named: set[str] = set()
        self._new: list[bytes] = []

    def key(self, picture: Picture) -> str:
        if picture.key not in self._named:
            self._named.add(picture.key)
            self._new.append(picture.data)
        return picture.key

    def spans(self, prompt: Prompt) -> list[dict[str, Any]]:
        return [vars(span) | {"image": self.key(span.image)} for span in prompt.images]

    def new(self) -> list[bytes]:
        new, self._new = self._new, []
        return new


def _prompt_columns(prompt: SharedPrompt, places: dict[SharedPrompt, int], pictures: _PictureColumn) -> dict[str, Any]:
    added = prompt.added if prompt.earlier in places else prompt.whole()
    columns = {"prompt_added": added.ids, "prompt_images": pictures.spans(added)}
    if prompt.earlier not in places:
        return columns
    return columns | {"prompt_kept": prompt.kept, "prompt_from": places[prompt.earlier]}


def _mask_columns(reply: Reply) -> dict[str, object]:
    """A grammar's masks are large and repeat, so each is stored once, and each token has the index of its own."""
    if not (reply.allowed and isinstance(reply.allowed[0], bytes)):
        return {"allowed": reply.allowed}
    masks = [*dict.fromkeys(reply.allowed)]
    return {"masks": masks, "mask_index": [*map(masks.index, reply.allowed)]}


def read_episodes(file: Path | bytes, origin: str = "") -> tuple[list[Episode], Estimates]:
    """The episodes and estimates in a file, given by its path, or by its content and a name for errors."""
    return decode_steps(read_steps(file, origin))


def stored_pictures(table: pa.Table) -> dict[str, Picture]:
    """The pictures in a file's whole table, by their keys."""
    stored = pc.list_flatten(table["image_data"]).to_pylist() if "image_data" in table.column_names else ()
    return {picture.key: picture for picture in map(Picture.stored, stored)}


def decode_steps(table: pa.Table, pictures: dict[str, Picture] | None = None) -> tuple[list[Episode], Estimates]:
    """The episodes and estimates in a file's table. Steps have no tokens or images if it lacks those columns.

    For only some of a file's rows, give the `stored_pictures` of all, since each is in one row alone.
    """
    pictures = stored_pictures(table) if pictures is None else pictures
    members = groupby(table.to_pylist(), key=lambda row: (row["group"], row["member"]))
    distance, mask, credit, note = (table[name].to_numpy() for name in ESTIMATES)
    return [_episode([*rows], pictures) for _, rows in members], Estimates(distance, mask, credit, note.astype(str))


def decode_faults(table: pa.Table) -> list[dict[str, Any]]:
    """The episodes that a file has no rows for: the fields of each one's `Assignment`, and its `fault`."""
    return json.loads(table.schema.metadata.get(FAULTS_KEY, "[]"))


def read_steps(file: Path | bytes, origin: str = "", columns: list[str] | None = None) -> pa.Table:
    """The file's table, with a row for each step: all its columns, or those named."""
    try:
        with pq.ParquetFile(io.BytesIO(file) if isinstance(file, bytes) else file) as parquet:
            found = (parquet.schema_arrow.metadata or {}).get(FORMAT_KEY, b"none")
            if found not in READABLE:
                raise DataError(
                    f"{origin or file!s} has episode format {found.decode()}, and this release reads 1 to {int(FORMAT)}"
                )
            table = parquet.read(columns)
            if "prompt_ids" in table.column_names:  # formats 1 and 2 have each prompt whole
                table = table.rename_columns({"prompt_ids": "prompt_added"})
                table = table.replace_schema_metadata(parquet.schema_arrow.metadata)  # which renaming drops
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"cannot read the episode file {origin or file!s}: {error}") from error
    for name in columns or SCHEMA.names:
        if name not in table.column_names:  # earlier formats have fewer
            table = table.append_column(SCHEMA.field(name), pa.nulls(len(table), SCHEMA.field(name).type))
    return table


def _episode(rows: list[dict[str, Any]], pictures: dict[str, Picture]) -> Episode:
    def shown(keys: list[str] | None) -> tuple[Picture, ...]:
        return tuple(pictures[key] for key in keys or ())

    def prompt_of(ids: list[int], spans: list[dict[str, Any]] | None) -> Prompt:
        images = (ImageSpan(span["start"], span["end"], pictures[span["image"]]) for span in spans or ())
        return Prompt(np.array(ids, np.int32), tuple(images))

    prompts: list[SharedPrompt] = []
    for row in rows:
        earlier = None if row.get("prompt_from") is None else prompts[row["prompt_from"]]
        added = prompt_of(row.get("prompt_added", []), row.get("prompt_images"))
        prompts.append(SharedPrompt(added, earlier, row.get("prompt_kept") or 0))
    steps = [
        Step(
            **_filled(row, STEP_FIELDS),
            prompt=prompt,  # type: ignore[arg-type]
            reply=_reply(row) if "reply_ids" in row else NO_REPLY,
            text=row["reply"],
            images=shown(row.get("images")),
        )
        for row, prompt in zip(rows, prompts, strict=True)
    ]
    last = rows[-1]
    if last["reward"] is None:  # format 1 has only the score
        steps[-1] = steps[-1].changed(reward=last["score"])
    cut_off = None
    if last["cut_off_state"]:
        cut_off = CutOff(
            tuple(last["cut_off_state"]), prompt_of(last["cut_off_prompt_ids"], last.get("cut_off_images"))
        )
    return Episode(
        **_filled(last, (*EPISODE_FIELDS, "overflowed", "error", "conversations")),
        assignment=Assignment(**{field.name: last[field.name] for field in fields(Assignment)}),
        steps=steps,
        final_observation=last["next_observation"],
        cut_off=cut_off,
        final=StateView(**_filled(last["final"] or {}, vars(StateView()))),
        info=dict(last["info"] or ()),
        final_images=shown(last.get("final_images")),
    )


def _filled(row: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """A row's values under these names, with tuples for lists. A null is left out, so that a default holds."""
    values = {name: row[name] for name in names if row.get(name) is not None}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


def _reply(row: dict[str, Any]) -> Reply:
    allowed = [row["masks"][index] for index in row["mask_index"]] if row.get("masks") else row["allowed"]
    return Reply(np.array(row["reply_ids"], np.int32), np.array(row["logprobs"], np.float32), allowed)
