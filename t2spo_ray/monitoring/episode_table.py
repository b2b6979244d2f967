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

Rows = list[list[object]]


def sample_groups(steps: pa.Table, count: int) -> pa.Table:
    """The rows of an episode file, without tokens, of the groups that `sample_rows` needs. Each has its own images."""
    chosen = _chosen(steps, count)
    kept = steps.filter(pc.is_in(steps["group"], pa.array([*dict(chosen)], pa.int32())))
    pictures = stored_pictures(steps)
    shown = [
        [pictures[key].data for key in row["images"] or () if (row["group"], row["member"]) in chosen]
        for row in kept.select(["group", "member", "images"]).to_pylist()
    ]
    return kept.select(STORED_COLUMNS).append_column("shown", pa.array(shown, pa.list_(pa.binary())))


def sample_rows(steps: pa.Table, count: int) -> Rows:
    """The steps of `count` episodes, as rows under `COLUMNS`."""
    chosen = _chosen(steps, count)
    by_group = {group: _episodes(steps.filter(pc.equal(steps["group"], group))) for group in dict(chosen)}
    return [row for group, member in chosen for row in by_group[group][member]]


def captioned_images(sample: pa.Table) -> list[tuple[Picture, str]]:
    """The images in `sample_groups`, each with its step in words."""
    caption = "{task}, member {member}, step {step}: {action!r:.200}, advantage {advantage:.2f}"
    rows = sample.to_pylist() if "shown" in sample.column_names else ()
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


def _episodes(group: pa.Table) -> dict[int, Rows]:
    """The rows of each of a group's episodes, by member."""
    episodes, estimates = decode_steps(group.select(STORED_COLUMNS))
    explained = zip(
        (each.sentence for each in explanations(group)),
        map(rounded, estimates.distance),
        estimates.credit.tolist(),
        (NOTES.get(note, note) for note in estimates.note.tolist()),  # wandb refuses a column of mixed types
        strict=True,
    )
    found = {}
    for episode in episodes:
        which = [episode.assignment.task, episode.assignment.member, episode.shown_ending]
        steps = enumerate(episode.steps)
        found[episode.assignment.member] = [
            [*which, at, step.observation, step.text, step.action, *next(explained)] for at, step in steps
        ]
    return found
