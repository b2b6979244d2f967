"""The choice of the groups that fit in a page."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer

from t2spo_ray.monitoring.report.encoding import Json, shortened, to_json
from t2spo_ray.monitoring.report.groups import describe_group
from t2spo_ray.pictures import Picture
from t2spo_ray.runs.episode_file import decode_faults, read_steps, stored_pictures
from t2spo_ray.runs.folder import RunFolder

MIN_TEXT = 100
MAX_TEXT = 20_000
"""The bounds on the characters that a sample keeps of a text, and on the bytes of an image."""
TEXTS_PER_STEP = 6
IMAGE_WEIGHT = 4
"""How many more times an image's characters count, since they do not compress as text does."""


class Sample:
    """A run's rounds, with about `budget` characters of their groups, or else with all those of the rounds `whole`."""

    def __init__(self, run: RunFolder, tokenizer: Tokenizer | None, budget: int, whole: Sequence[int]) -> None:
        self._run = run
        self._tokenizer = tokenizer
        self._budget = budget
        self._whole = whole
        self._used = 0

    def rounds(self, phase: str) -> Iterator[tuple[pa.Table, Json]]:
        """Each round of `eval`, and then of `train`: all its steps, and the page's data with the groups that fit.

        Evaluations are taken whole, the last and the first before others, and leave a third of the budget to training.
        Training rounds share the rest. Their tasks come in a random order, so their first groups are a fair sample.
        """
        limit = self._budget * 2 // 3 if phase == "eval" and self._run.played("train") else self._budget
        order = spread(self._run.played(phase))
        is_full = False
        for done, number in enumerate(order):
            steps = read_steps(*self._run.episode_file(phase, number))
            faults = decode_faults(steps)
            pictures = stored_pictures(steps)
            tasks = {each["group"]: each["task"] for each in [*steps.select(["group", "task"]).to_pylist(), *faults]}
            sharing = len(order) - done if phase == "train" else 2 if done == 0 and order[1:] else 1
            share = self._used + (limit - self._used) // sharing
            groups: list[Json] = []
            is_wanted = number in self._whole if self._whole else not is_full
            for group in sorted(tasks) if is_wanted else ():
                own = [each for each in faults if each["group"] == group]
                described, size = self._group(steps.filter(pc.equal(steps["group"], group)), pictures, own)
                # A phase always has one group, and a round has one while any fits.
                if not self._whole and (groups or done) and self._used + size > (share if groups else limit):
                    break
                groups.append(described | {"number": group, "task": tasks[group]})
                self._used += size
            is_full = not groups
            yield steps, {"phase": phase, "number": number, "total": len(tasks), "groups": groups}

    def _group(self, rows: pa.Table, pictures: dict[str, Picture], faults: list[Json]) -> tuple[Json, int]:
        """A group's data and its size. If it would take a third of the budget, its texts are shortened further."""
        limit = None if self._whole else MAX_TEXT
        described = describe_group(rows, pictures, self._tokenizer, limit)
        size = _size(described)
        if limit and size > self._budget // 3:
            limit = min(max(self._budget // 3 // TEXTS_PER_STEP // max(len(rows), 1), MIN_TEXT), MAX_TEXT)
            described = describe_group(rows, pictures, self._tokenizer, limit)
            size = _size(described)
        described["faults"] = [{"member": each["member"], "fault": shortened(each["fault"], limit)} for each in faults]
        return described, size + len(str(described["faults"]))


def _size(group: Json) -> int:
    return len(to_json(group)) + IMAGE_WEIGHT * sum(map(len, group["images"]))


def spread(rounds: Sequence[int]) -> list[int]:
    """The rounds in an order of which any start covers the run: the last, the first, and then the gaps' middles."""
    places = [len(rounds) - 1, 0][: len(rounds)]
    gaps = [(0, len(rounds) - 1)]
    for low, high in gaps:
        if high - low > 1:
            middle = (low + high) // 2
            places.append(middle)
            gaps += [(middle, high), (low, middle)]
    return [rounds[place] for place in places]
