"""The suite of `t2spo study rules`: other people's environments with their own rewards, and its tables."""

from collections.abc import Mapping, Sequence

import numpy as np

from t2spo_ray.errors import ConfigError
from t2spo_ray.studies.compare import Arm
from t2spo_ray.studies.intervals import over_seeds
from t2spo_ray.studies.tables import table

ONE_ROOM = "fold: train, numLocations: 1, includeDoors: 0"
ENVIRONMENTS = {
    "lake": "name: 'gym:FrozenLake-v1', max_steps: 16, options: {success_rate: 0.9}",
    "taxi": "name: 'gym:Taxi-v4', max_steps: 100",
    "lava": "name: 'gym:MiniGrid-LavaGapS6-v0', max_steps: 24",
    "door": "name: 'gym:MiniGrid-DoorKey-5x5-v0', max_steps: 60",
    "goto": "name: 'gym:BabyAI-GoToLocal-v0', max_steps: 16",
    "tidy": f"name: 'twx:twc', max_steps: 8, options: {{{ONE_ROOM}, numItemsToPutAway: 1}}",
    "cook": f"name: 'twx:cookingworld', max_steps: 25, options: {{{ONE_ROOM}, numIngredients: 1, "
    "numDistractorItems: 0, limitInventorySize: 0}",
    "blackjack": "name: 'gym:Blackjack-v1'",
    "obstacles": "name: 'gym:MiniGrid-Dynamic-Obstacles-6x6-v0', max_steps: 30",
    "pickup": "name: 'gym:BabyAI-PickupDist-v0', max_steps: 20",
    "coin": "name: 'twx:coin', max_steps: 25, options: {numLocations: 5, includeDoors: 1}",
    "alfworld": "name: alfworld, data: generated, max_steps: 24, generator: {receptacles: 4, objects: 4}",
    "webshop": "name: webshop, max_steps: 15, prompt: compact",
}
"""The `env` keys of each. Step limits were set with GRPO alone, so that it learns and does not finish early."""
SETS = {
    "tuning": ("lake", "taxi", "lava", "door", "goto", "tidy", "cook"),
    "held-out": ("blackjack", "obstacles", "pickup", "coin"),
}
"""Design a rule on the first, and run the second once."""

Curves = Mapping[str, Mapping[str, Arm]]
"""By environment, and then by arm."""


def chosen_environments(names: str) -> list[str]:
    """The environments of a list of sets and single names, with commas between."""
    found = [each for name in map(str.strip, names.split(",")) for each in SETS.get(name, [name])]
    if unknown := [name for name in found if name not in ENVIRONMENTS]:
        raise ConfigError(f"--suite has no {unknown[0]!r}. Give any of {', '.join([*SETS, *ENVIRONMENTS])}")
    return [*dict.fromkeys(found)]


def by_environment(curves: Curves) -> str:
    """A table of each arm's area in each environment. A `!` marks one that is clearly below the first arm's."""
    rows = []
    for name in next(iter(curves.values())):
        cells = []
        for arms in curves.values():
            lead = over_seeds(arms[name].area - next(iter(arms.values())).area)
            cells.append(f"{100 * arms[name].area.mean():.0f}{'!' * (lead.high is not None and lead.high < 0)}")
        rows.append([name, *cells])
    return table(["area in %", *curves], rows)


def overall(curves: Curves, environments: Sequence[str]) -> str:
    """A table of each arm's means over the environments, and of the last arm's lead over it. Intervals are by seed."""
    means = []
    for name, arm in curves[environments[0]].items():
        success = np.mean([curves[each][name].success for each in environments], axis=0)
        means.append(Arm(name, arm.seeds, arm.episodes, success))
    level = float(means[0].success[:, -1].mean())
    rows = []
    for arm in means:
        needed = Arm(arm.name, [0], arm.episodes, arm.success.mean(axis=0, keepdims=True)).needed(level)
        rows.append(
            [
                arm.name,
                *(f"{over_seeds(values).clipped(0, 1):.1%}" for values in (arm.success[:, -1], arm.area)),
                "" if arm is means[-1] else f"{over_seeds(100 * (means[-1].area - arm.area)):+.1f}",
                f"{needed[0]:.0f}" if needed else "never",
            ]
        )
    return table(["arm", "final success", "area", f"lead of {means[-1].name}", f"episodes to {level:.1%}"], rows)
