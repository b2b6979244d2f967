"""The runs of a sweep: every combination of some overrides' values."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from t2spo_ray.config import Config
from t2spo_ray.config.loading import load_config
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.registry import ignored_keys
from t2spo_ray.runs.arms import is_incidental

MAX_RUNS = 1000
MAX_NAME = 120


@dataclass(frozen=True)
class Point:
    """One run of a sweep."""

    name: str
    """Its folder's name: the values that tell it from the others."""
    overrides: tuple[str, ...]
    config: Config


def grid(recipe: str, overrides: Sequence[str]) -> list[Point]:
    """The runs, each with its config checked. Seeds vary slowest, so that every arm has one before any has two.

    A key is left out of the runs whose algorithm would ignore it.
    """
    axes = {key.strip(): _values(text) if equals else [] for key, equals, text in (o.partition("=") for o in overrides)}
    if bad := [key for key, values in axes.items() if not values]:
        raise ConfigError(f"{bad[0]!r} is not of the form key=value or key=value,value")
    if same := [key for key, values in axes.items() if len(values) > 1 and key != "run.seed" and is_incidental(key)]:
        raise ConfigError(f"runs that differ only in {same[0]} are one arm, so they cannot be compared. Give one value")
    count = math.prod(map(len, axes.values()))
    if count > MAX_RUNS:
        raise ConfigError(f"this sweep has {count:,} runs, and the most is {MAX_RUNS:,}")
    keys = sorted(axes, key=lambda key: key != "run.seed")
    combinations = [dict(zip(keys, values, strict=True)) for values in itertools.product(*map(axes.__getitem__, keys))]
    ignored = [ignored_keys(load_config(recipe, _overrides(each, axes))).keys() for each in combinations]
    by_all = set.intersection(*map(set, ignored))  # which are refused when the runs are checked
    points = []
    for combination, unread in zip(combinations, ignored, strict=True):
        chosen = {key: value for key, value in combination.items() if key not in unread - by_all}
        # The seed and the algorithm are always named, so that more of either can be added to a finished sweep.
        named = [
            f"{key}={chosen[key]}" for key in chosen if len(axes[key]) > 1 or key in ("run.seed", "algorithm.name")
        ]
        point = Point(
            _folder_name(sorted(named)), _overrides(chosen, axes), load_config(recipe, _overrides(chosen, axes))
        )
        if chosen == combination or point not in points:
            points.append(point)
    if len({point.config.model_dump_json() for point in points}) < len(points):
        raise ConfigError("two runs of this sweep have the same settings. Give each value once")
    return points


def _overrides(chosen: dict[str, str], order: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"{key}={chosen[key]}" for key in order if key in chosen)


def _values(text: str) -> list[str]:
    """The text, split at the commas that are outside brackets and have no backslash before them."""
    values = [""]
    depth = 0
    for piece in re.findall(r"\\,|.", text, re.DOTALL):
        depth += (piece in "[{") - (piece in "]}")
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece[-1]
    return [value.strip() for value in values]


def _folder_name(settings: list[str]) -> str:
    name = "_".join(settings).replace("=", "-") or "run"
    if re.fullmatch(rf"[\w.-]{{1,{MAX_NAME}}}", name, re.ASCII):
        return name
    readable = re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII)[:MAX_NAME]
    return f"{readable}-{hashlib.sha256(ascii(settings).encode()).hexdigest()[:8]}"
