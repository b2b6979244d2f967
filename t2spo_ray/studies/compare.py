"""Runs that differ only in their seed, taken together and set beside other such runs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from t2spo_ray.errors import ConfigError, DataError
from t2spo_ray.runs.arms import arm_names
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.studies.intervals import Estimate, over_seeds
from t2spo_ray.studies.tables import table
from t2spo_ray.types import Floats, Metrics


@dataclass(frozen=True)
class Arm:
    """The held-out learning curves of runs that differ only in their seed."""

    name: str
    seeds: list[int]
    episodes: Floats
    """Training episodes played before each evaluation."""
    success: Floats  # [seeds, evaluations]
    faults: int = 0
    """In the last evaluations, the episodes that could not be played or ended in an error."""
    is_score: bool = False
    """The task states no success, so `success` holds the mean scores."""

    def estimate(self, values: Floats) -> Estimate:
        """The mean of a value for each seed, with its interval."""
        return over_seeds(values) if self.is_score else over_seeds(values).clipped(0, 1)

    @cached_property
    def area(self) -> Floats:
        """The mean height of each seed's curve."""
        return np.asarray(np.trapezoid(self.success, self.episodes)) / np.ptp(self.episodes)

    def needed(self, level: float) -> list[float]:
        """Episodes until success first reached the level, on a line between evaluations; for the seeds that did."""
        found = []
        for curve in self.success[self.success.max(axis=1) >= level]:
            at = int((curve >= level).argmax())
            near = slice(max(at - 1, 0), at + 1)
            found.append(float(np.interp(level, curve[near], self.episodes[near])))
        return found


def arms(runs: Sequence[RunFolder]) -> list[Arm]:
    """The runs, grouped into arms. Each is named by its algorithm, and by what tells it from others of that."""
    grouped: dict[str, dict[int, RunFolder]] = defaultdict(dict)
    for run, name in zip(runs, arm_names(runs), strict=True):
        if other := grouped[name].get(seed := run.required_config().run.seed):
            raise ConfigError(f"{other} and {run} have the same settings and seed, so they are one sample. Give one")
        grouped[name][seed] = run
    is_score = not all(any("eval/success" in line for line in run.metrics()) for run in runs)
    return [_arm(name, dict(sorted(by_seed.items())), is_score) for name, by_seed in grouped.items()]


def summary(found: Sequence[Arm], level: float | None = None) -> str:
    """A table of each arm's final success, area and episodes to reach `level`.

    The baseline is GRPO, or else the first arm. The level is by default the baseline's mean final success.
    """
    base = next((arm for arm in found if arm.name.split()[0] == "grpo"), found[0])
    level = float(base.success[:, -1].mean()) if level is None else level
    if not (base.is_score or 0 <= level <= 1):
        raise ConfigError(f"--level is a share of successes here, from 0 to 1, and not {level:g}")
    measure, form, scale, lead_form = ("score", ".4g", 1, "+.3g") if base.is_score else ("success", ".1%", 100, "+.1f")
    rows = []
    for arm in found:
        needed = arm.needed(level)
        shared = [seed for seed in arm.seeds if seed in base.seeds]
        lead = [arm.area[arm.seeds.index(seed)] - base.area[base.seeds.index(seed)] for seed in shared]
        reached = (
            f"{over_seeds(needed).clipped(0, np.inf):.0f}, by {len(needed)} of {len(arm.seeds)}" if needed else "never"
        )
        means = [f"{arm.estimate(values):{form}}" for values in (arm.success[:, -1], arm.area)]
        means[0] += f", with {arm.faults} errors or faults as failures" if arm.faults else ""
        ahead = f"{over_seeds(scale * np.array(lead)):{lead_form}}" if lead and arm is not base else ""
        rows.append([arm.name, len(arm.seeds), f"{arm.episodes[-1]:.0f}", *means, ahead, reached])
    header = ["arm", "seeds", "episodes", f"final {measure}", "area under the curve"]
    return table([*header, f"area less {base.name}'s, by seed", f"episodes to reach {level:{form}}"], rows)


def plot(found: Sequence[Arm], file: Path) -> None:
    """Draw each arm's mean curve and its 95% band into a file."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "svg.hashsalt": "t2spo"}):
        figure = Figure((7, 4), layout="constrained")
        axes = figure.subplots()
        scale, measure = (1, "score") if any(arm.is_score for arm in found) else (100, "success (%)")
        for arm in found:
            points = [arm.estimate(column) for column in arm.success.T]
            axes.plot(arm.episodes, [scale * point.value for point in points], marker=".", label=arm.name)
            if len(arm.seeds) > 1:
                low, high = scale * np.array([(point.low, point.high) for point in points]).T
                axes.fill_between(arm.episodes, low, high, alpha=0.1)
        axes.set(xlabel="training episodes", ylabel=f"held-out {measure}, with 95% intervals")
        if found:
            axes.legend(frameon=False)
        try:
            figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot write the plot {file}: {error}") from error


def _arm(name: str, by_seed: dict[int, RunFolder], is_score: bool) -> Arm:
    """The arm of these runs, over the evaluations that all seeds have."""
    evaluations = []
    for run in by_seed.values():
        lines = run.metrics()
        # Episodes that were set aside count too, or two seeds would have no evaluation at the same place.
        assigned = np.cumsum([line.get("train/episodes", 0) + line.get("train/set_aside", 0) for line in lines])
        evaluations.append(
            {at: line for at, line in zip(assigned, lines, strict=True) if {"eval/score", "eval/success"} & {*line}}
        )
    common = sorted(set.intersection(*map(set, evaluations)))
    if len(common) < 2:
        raise DataError(f"{', '.join(map(str, by_seed.values()))}: a curve needs two evaluations that every seed has")
    success = np.array(
        [[lines[at]["eval/score"] if is_score else _success(lines[at]) for at in common] for lines in evaluations]
    )
    faults = sum(lines[common[-1]].get(key, 0) for lines in evaluations for key in ("eval/set_aside", "eval/errors"))
    return Arm(name, [*by_seed], np.array(common, float), success, int(faults), is_score)


def _success(line: Metrics) -> float:
    """An evaluation's success over all its episodes. Stored runs without `eval/errors` left out those set aside."""
    left_out = 0 if "eval/errors" in line else line.get("eval/set_aside", 0)
    success = line.get("eval/success", 0)  # an environment may mention success only with its first win
    return success * (line["eval/episodes"] / (line["eval/episodes"] + left_out) if left_out else 1)
