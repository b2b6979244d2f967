"""Narrators, which put the states and actions of Gymnasium's environments into words."""

import io
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from importlib import import_module
from typing import Any, ClassVar

import gymnasium
import numpy as np

from envs.checked import stated_success
from t2spo_ray.errors import ConfigError

COMPASS = {"north": (-1, 0), "south": (1, 0), "east": (0, 1), "west": (0, -1)}
"""The change in row and column of a move."""


class Narrator:
    """The narrator of any environment: its text rendering if it has one, and else its observation."""

    names: Sequence[str]
    """The actions, in the order of their numbers."""
    GOAL = "Earn as much reward as you can."

    def __init__(self, spec: Any, options: dict[str, Any]) -> None:
        self.env = gymnasium.make(spec, **options)
        space = self.env.action_space
        if not isinstance(space, gymnasium.spaces.Discrete):
            raise ConfigError(
                f"{spec.id} has the actions {space}, and only Discrete ones can be named. Use envs.GymText"
            )
        self.first_action = int(space.start)
        if not hasattr(self, "names"):
            self.names = [str(space.start + at) for at in range(space.n)]
            if "ansi" in self.env.metadata.get("render_modes", ()) and "render_mode" not in options:
                self.env.close()
                self.env = gymnasium.make(spec, render_mode="ansi", **options)

    def reset(self, seed: int) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(seed=seed)

    def goal(self, seen: Any) -> str:
        return self.GOAL

    def text(self, seen: Any) -> str:
        if self.env.render_mode == "ansi":
            return str(self.env.render())
        return np.array2string(seen, precision=3, threshold=10_000) if isinstance(seen, np.ndarray) else str(seen)

    def picture(self, seen: Any) -> Any:
        """What to show in place of text: the rendering with `render_mode=rgb_array`, or an observation of pixels."""
        if self.env.render_mode == "rgb_array":
            return self.env.render()
        is_pixels = isinstance(seen, np.ndarray) and seen.dtype == np.uint8 and seen.shape[2:] == (3,)
        return seen if is_pixels else None

    def mask(self, info: Mapping[str, Any]) -> Sequence[bool]:
        """For each action, whether it can do anything now."""
        return info.get("action_mask", [True] * len(self.names))

    def success(self, terminated: bool, reward: float, info: Mapping[str, Any]) -> bool | None:
        """Whether this step solved the task. None if the environment does not say."""
        stated = stated_success(info)
        return stated and terminated


class FrozenLake(Narrator):
    """Unless `desc` or `map_name` is given, each task's seed draws a map."""

    names = ("west", "south", "east", "north")
    GOAL = "Reach the gift."
    TILES: ClassVar = {b"H": "a hole", b"G": "the gift", b"S": "ice", b"F": "ice"}

    def __init__(self, spec: Any, options: dict[str, Any]) -> None:
        super().__init__(spec, options)
        self._remake = None if {"desc", "map_name"} & options.keys() else (spec, options)

    def reset(self, seed: int) -> tuple[Any, dict[str, Any]]:
        from gymnasium.envs.toy_text.frozen_lake import generate_random_map

        if self._remake:
            spec, options = self._remake
            tiles = np.array([[*row] for row in generate_random_map(self.env.get_wrapper_attr("nrow"), seed=seed)])
            desc = ["".join(row) for row in np.rot90(tiles, seed)]
            self.env.close()
            self.env = gymnasium.make(spec, desc=desc, disable_env_checker=True, **options)
        return super().reset(seed)

    def text(self, seen: Any) -> str:
        tiles = self.env.get_wrapper_attr("desc")
        return _surroundings(tiles, divmod(seen, tiles.shape[1]), self.TILES, np.argwhere(tiles == b"G")[0])

    def success(self, terminated: bool, reward: float, info: Mapping[str, Any]) -> bool:
        return terminated and self.env.get_wrapper_attr("desc").flat[self.env.get_wrapper_attr("s")] == b"G"


class CliffWalking(Narrator):
    names = ("north", "east", "south", "west")
    GOAL = "Reach the gift."

    def text(self, seen: Any) -> str:
        tiles = np.zeros((4, 12), int)
        tiles[3, 1:] = [*[1] * 10, 2]
        return _surroundings(tiles, divmod(seen, 12), {0: "grass", 1: "the cliff", 2: "the gift"}, (3, 11))

    def success(self, terminated: bool, reward: float, info: Mapping[str, Any]) -> bool:
        return terminated


class Taxi(Narrator):
    names = ("south", "north", "east", "west", "pick up", "drop off")
    GOAL = "Bring the passenger to the hotel."

    def text(self, seen: Any) -> str:
        *taxi, passenger, hotel = self.env.get_wrapper_attr("decode")(seen)
        stands = self.env.get_wrapper_attr("locs")
        if passenger == len(stands):
            return f"The passenger is aboard. {_bearing('The hotel', taxi, stands[hotel])}"
        return f"The taxi is empty. {_bearing('The passenger', taxi, stands[passenger])}"

    def success(self, terminated: bool, reward: float, info: Mapping[str, Any]) -> bool:
        return terminated


class Blackjack(Narrator):
    names = ("stick", "hit")
    GOAL = "Beat the dealer at blackjack."

    def text(self, seen: Any) -> str:
        return f"You have {'a soft' if seen[2] else 'a hard'} {seen[0]}. The dealer shows {seen[1]}."

    def success(self, terminated: bool, reward: float, info: Mapping[str, Any]) -> bool:
        return terminated and reward > 0


class MiniGrid(Narrator):
    """It tells only what is in the agent's own view, in which the agent is at the bottom and faces up."""

    names: Sequence[str] = ("turn left", "turn right", "go forward", "pick up", "drop", "toggle", "done")

    def __init__(self, spec: Any, options: dict[str, Any]) -> None:
        super().__init__(spec, options)
        self.names = self.names[: self.env.action_space.n]  # type: ignore[attr-defined]

    def reset(self, seed: int) -> tuple[Any, dict[str, Any]]:
        with redirect_stdout(io.StringIO()):  # BabyAI prints each layout that it rejects
            return super().reset(seed)

    def goal(self, seen: Any) -> str:
        return str(seen["mission"])

    def text(self, seen: Any) -> str:
        view = seen["image"]
        column, row = len(view) // 2, len(view) - 1
        beside = {"Ahead": (column, row - 1), "Left": (column - 1, row), "Right": (column + 1, row)}
        clauses = [f"{side} is {_thing(*view[at])}" for side, at in beside.items()]
        for x, y in np.argwhere((view[:, :, 0] >= _LANDMARKS.start) & (view[:, :, 0] < _LANDMARKS.stop)).tolist():
            if (x, y) == (column, row):
                clauses.append(f"You carry {_thing(*view[x, y])}")
            else:
                ways = {"ahead": row - y, "left": column - x, "right": x - column}
                clauses += [
                    f"{_thing(*view[x, y])} is {way} by {far}".capitalize() for way, far in ways.items() if far > 0
                ]
        return ". ".join(clauses) + "."

    def mask(self, info: Mapping[str, Any]) -> Sequence[bool]:
        game: Any = self.env.unwrapped
        ahead = game.grid.get(*game.front_pos)
        can_pick_up = bool(ahead and ahead.can_pickup() and not game.carrying)
        can_toggle = bool(ahead and ahead.type in ("door", "box"))
        needs_done = game.spec.id.startswith("MiniGrid-GoTo")
        return [True, True, True, can_pick_up, bool(game.carrying and not ahead), can_toggle, needs_done][
            : len(self.names)
        ]

    def success(self, terminated: bool, reward: float, info: Mapping[str, Any]) -> bool:
        return terminated and reward > 0  # MiniGrid pays for nothing but its mission


_LANDMARKS = range(4, 9)
"""MiniGrid's numbers for a door, a key, a ball, a box and the goal."""
NARRATORS = {"FrozenLakeEnv": FrozenLake, "CliffWalkingEnv": CliffWalking, "TaxiEnv": Taxi, "BlackjackEnv": Blackjack}
"""By the class in an environment's entry point."""


def narrator_for(id: str, options: dict[str, Any]) -> Narrator:
    """The narrator of the environment with this id, which may be `MODULE:ID` as in `gymnasium.make`."""
    module, _, name = id.rpartition(":")
    try:
        if module:
            import_module(module)
        spec = gymnasium.spec(name)
    except (ImportError, gymnasium.error.Error) as error:
        raise ConfigError(f"env.name: {error}") from error
    package, _, kind = str(spec.entry_point).rpartition(":")
    if package.startswith("minigrid."):
        return MiniGrid(spec, options)
    return NARRATORS.get(kind, Narrator)(spec, options) if package.startswith("gymnasium.") else Narrator(spec, options)


def _surroundings(tiles: np.ndarray, at: Sequence[int], names: Mapping[Any, str], gift: Sequence[int]) -> str:
    """The tiles next to a place on a map, and the way to the gift."""
    clauses = []
    for way, (down, right) in COMPASS.items():
        row, column = at[0] + down, at[1] + right
        is_inside = 0 <= row < tiles.shape[0] and 0 <= column < tiles.shape[1]
        clauses.append(f"{way.capitalize()} is {names[tiles[row, column]] if is_inside else 'a wall'}.")
    return " ".join([*clauses, _bearing("The gift", at, gift)])


def _bearing(name: str, start: Sequence[int], target: Sequence[int]) -> str:
    away = {
        way: down * (target[0] - start[0]) + right * (target[1] - start[1]) for way, (down, right) in COMPASS.items()
    }
    return " ".join(f"{name} is {way} by {far}." for way, far in away.items() if far > 0) or f"{name} is here."


def _thing(kind: int, colour: int, state: int) -> str:
    """A cell of MiniGrid's view."""
    from minigrid.core.constants import IDX_TO_COLOR, IDX_TO_OBJECT

    name = IDX_TO_OBJECT[kind]
    if name == "door":
        return f"the {('open', 'closed', 'locked')[state]} {IDX_TO_COLOR[colour]} door"
    return f"the {IDX_TO_COLOR[colour]} {name}" if kind in _LANDMARKS else name
