"""A few whole episodes of a round, as rows of a table for people to read."""

from itertools import zip_longest

import pyarrow as pa
import pyarrow.compute as pc

from t2spo_ray.monitoring.notes import NOTES
from t2spo_ray.monitoring.report.encoding import rounded
from t2spo_ray.monitoring.report.terms import explanations
from t2spo_ray.pictures import Picture
from t2spo_ray.runs.episode_file import SCHEMA, TOKEN_COLUMNS, decode_steps, stored_pictures

COLUMNS = ["task", "member", "ending", "step", "observation", "reply", "action", "why", "distance", "credit", "note"]
STORED_COLUMNS = [name for name in SCHEMA.names if name not in TOKEN_COLUMNS and "image" not in name]


def sample_episodes(steps: pa.Table, count: int) -> pa.Table:
    """An episode file's rows for `count` episodes, without tokens. The column `shown` has each step's images."""
    parts = [steps.filter((pc.field("group") == at) & (pc.field("member") == own)) for at, own in _chosen(steps, count)]
    kept = pa.concat_tables([steps.slice(0, 0), *parts])
    pictures = stored_pictures(steps)
    shown = [[pictures[key].data for key in keys or ()] for keys in kept["images"].to_pylist()]
    return kept.select(STORED_COLUMNS).append_column("shown", pa.array(shown, pa.list_(pa.binary())))


def table_rows(sample: pa.Table) -> list[list[object]]:
    """The steps of `sample_episodes`, as rows under `COLUMNS`."""
    episodes, estimates = decode_steps(sample)
    explained = zip(
        (each.sentence for each in explanations(sample)),
        map(rounded, estimates.distance),
        estimates.credit.tolist(),
        (NOTES.get(note, note) for note in estimates.note.tolist()),  # wandb refuses a column of mixed types
        strict=True,
    )
    rows = []
    for episode in episodes:
        which = [episode.assignment.task, episode.assignment.member, episode.shown_ending]
        for at, step in enumerate(episode.steps):
            rows.append([*which, at, step.observation, step.text, step.action, *next(explained)])
    return rows


def captioned_images(sample: pa.Table) -> list[tuple[Picture, str]]:
    """The images of `sample_episodes`, each with its step in words."""
    caption = "{task}, member {member}, step {step}: {action!r:.200}, advantage {advantage:.2f}"
    rows = sample.select(["task", "member", "step", "action", "advantage", "shown"]).to_pylist()
    return [(Picture.stored(data), caption.format_map(row)) for row in rows for data in row["shown"]]


def _chosen(steps: pa.Table, count: int) -> list[tuple[int, int]]:
    """The group and member of `count` episodes. Successes and others alternate, starting in groups that have both."""
    firsts = steps.select(["group", "member", "ending"]).filter(pc.equal(steps["step"], 0)).to_pylist()
    won, others = (
        [(row["group"], row["member"]) for row in firsts if (row["ending"] == "success") == success]
        for success in (True, False)
    )
    mixed = {group for group, _ in won} & {group for group, _ in others}
    in_turn = zip_longest(*(sorted(each, key=lambda episode: episode[0] not in mixed) for each in (won, others)))
    return [episode for pair in in_turn for episode in pair if episode][:count]
