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
from t2spo_ray.studies.intervals import over_seeds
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
    return [_arm(name, dict(sorted(by_seed.items()))) for name, by_seed in grouped.items()]


def summary(found: Sequence[Arm], level: float | None = None) -> str:
    """A table of each arm's final success, area and episodes to reach `level`.

    The baseline is GRPO, or else the first arm. The level is by default the baseline's mean final success.
    """
    base = next((arm for arm in found if arm.name.split()[0] == "grpo"), found[0])
    level = float(base.success[:, -1].mean()) if level is None else level
    rows = []
    for arm in found:
        needed = arm.needed(level)
        shared = [seed for seed in arm.seeds if seed in base.seeds]
        lead = [arm.area[arm.seeds.index(seed)] - base.area[base.seeds.index(seed)] for seed in shared]
        reached = (
            f"{over_seeds(needed).clipped(0, np.inf):.0f}, by {len(needed)} of {len(arm.seeds)}" if needed else "never"
        )
        means = [f"{over_seeds(values).clipped(0, 1):.1%}" for values in (arm.success[:, -1], arm.area)]
        means[0] += f", with {arm.faults} errors or faults as failures" if arm.faults else ""
        ahead = f"{over_seeds(100 * np.array(lead)):+.1f}" if lead and arm is not base else ""
        rows.append([arm.name, len(arm.seeds), f"{arm.episodes[-1]:.0f}", *means, ahead, reached])
    header = ["arm", "seeds", "episodes", "final success", "area under the curve"]
    return table([*header, f"area less {base.name}'s, by seed", f"episodes to reach {level:.1%}"], rows)


def plot(found: Sequence[Arm], file: Path) -> None:
    """Draw each arm's mean curve and its 95% band into a file."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "svg.hashsalt": "t2spo"}):
        figure = Figure((7, 4), layout="constrained")
        axes = figure.subplots()
        for arm in found:
            points = [over_seeds(column).clipped(0, 1) for column in arm.success.T]
            axes.plot(arm.episodes, [100 * point.value for point in points], marker=".", label=arm.name)
            if len(arm.seeds) > 1:
                low, high = 100 * np.array([(point.low, point.high) for point in points]).T
                axes.fill_between(arm.episodes, low, high, alpha=0.1)
        axes.set(xlabel="training episodes", ylabel="held-out success (%), with 95% intervals")
        if found:
            axes.legend(frameon=False)
        try:
            figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot write the plot {file}: {error}") from error


def _arm(name: str, by_seed: dict[int, RunFolder]) -> Arm:
    """The arm of these runs, over the evaluations that all seeds have."""
    evaluations = []
    for run in by_seed.values():
        lines = run.metrics()
        # Episodes that were set aside count too, or two seeds would have no evaluation at the same place.
        assigned = np.cumsum([line.get("train/episodes", 0) + line.get("train/set_aside", 0) for line in lines])
        evaluations.append({at: line for at, line in zip(assigned, lines, strict=True) if "eval/success" in line})
    common = sorted(set.intersection(*map(set, evaluations)))
    if len(common) < 2:
        raise DataError(f"{', '.join(map(str, by_seed.values()))}: a curve needs two evaluations that every seed has")
    success = np.array([[_success(lines[at]) for at in common] for lines in evaluations])
    faults = sum(lines[common[-1]].get(key, 0) for lines in evaluations for key in ("eval/set_aside", "eval/errors"))
    return Arm(name, [*by_seed], np.array(common, float), success, int(faults))


def _success(line: Metrics) -> float:
    """An evaluation's success over all its episodes. Stored runs without `eval/errors` left out those set aside."""
    left_out = 0 if "eval/errors" in line else line.get("eval/set_aside", 0)
    return line["eval/success"] * (line["eval/episodes"] / (line["eval/episodes"] + left_out) if left_out else 1)
