"""The true distance to the goal: the fewest commands that win, for a player who knows where everything is."""

import heapq
import math
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import count

from envs.alfworld.game import Game
from envs.alfworld.native import Episode


def distances(game: Game, actions: Sequence[str]) -> list[float]:
    """The true distance before each action, and after the last."""
    episode = Episode(game)
    known = _known(game)

    def here() -> float:
        key = episode.key()
        if key not in known:
            known[key] = shortest(game, episode)
        return known[key]

    return [here(), *(0 if episode.step(action).success else here() for action in actions)]


@lru_cache(maxsize=16)
def _known(game: Game) -> dict[Hashable, float]:
    """A cache of a game's distances by state, since a group's episodes meet the same states."""
    return {}


def shortest(game: Game, start: Episode) -> float:
    """The fewest commands that win from a state, by Dijkstra's search over errands.

    Every receptacle is one step from any other, so no other walk can help.
    """
    order = count()
    seen = set()
    frontier = [(0, False, next(order), start)]
    while frontier:
        cost, playing_on, _, episode = heapq.heappop(frontier)
        if cost and not playing_on:
            return cost
        key = episode.key()
        if key not in seen:
            seen.add(key)
            for errand in _errands(game, episode):
                after = episode.fork()
                won = False
                steps = 0
                for command in errand:
                    if not won and command in after.commands:
                        won = after.step(command).success
                        steps = steps + 1
                if steps:
                    heapq.heappush(frontier, (cost + steps, not won, next(order), after))
    return math.inf


def _errands(game: Game, episode: Episode) -> Iterator[list[str]]:
    """Go to a receptacle, open it if that is needed, and do one thing there. Commands that do not apply are skipped."""
    goal = game.goal
    held = episode.held
    types = game.object_types
    wanted = held is not None and types.get(held) == goal.object_type
    for name, receptacle in game.receptacles.items():
        go = f"go to {name}"
        inside = sorted(episode.contents(name))
        fits = held and (receptacle.type, types.get(held)) in game.fits
        if held is None:
            yield from (
                [go, f"open {name}", f"take {it} from {name}"] for it in inside if types.get(it) == goal.object_type
            )
        elif fits and (not wanted or receptacle.type == goal.target_type):
            yield [go, f"open {name}", f"put {held} in/on {name}" if game.dialect.legacy else f"move {held} to {name}"]
        if wanted and episode.appliance(name) == goal.task_type:
            yield [go, f"{goal.task_type} {held} with {name}"]
        if goal.task_type == "look":
            yield from ([go, f"use {lamp}"] for lamp in inside if types.get(lamp) == goal.target_type)
