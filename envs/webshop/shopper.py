"""A scripted shopper for demonstrations. Like the policy, it sees only the pages, and not which product is meant."""

from collections.abc import Sequence

from envs.protocol import Observation, Turn
from envs.webshop import pages
from envs.webshop.pages import BACK, BUY, PREV, SEARCH, Trail, click

PATIENCE = 4
"""Products that it opens before it settles for one without the right options."""


def shop(past: Sequence[Turn], now: Observation) -> str:
    """Search for the instruction, and buy the first result that offers the options which it names."""
    task = pages.instruction(past[0].observation if past else now.text).lower()
    trail = Trail.of(past)
    if SEARCH in now.actions:
        return pages.queries(task)[0]
    listed = pages.results(now)
    if listed is not None:
        unseen = [action for action in listed if action not in map(click, trail.opened)]
        return next(iter(unseen or listed), click(BACK))
    offered = pages.options(now)
    if offered is None:
        return click(PREV)
    wanted = {name: value for name, values in offered.items() if (value := _named(name, values, task))}
    if len(wanted) < task.count(": ") and len(trail.opened) < PATIENCE:
        return click(PREV)
    return click(next((value for value in wanted.values() if value not in trail.chosen.values()), BUY))


def _named(name: str, values: list[str], task: str) -> str | None:
    """A synthetic goal says `name: value`; in a human one, the value may stand anywhere."""
    if ": " in task:
        named = [value for value in values if f"{name}: {value}," in f"{task},"]
    else:
        named = pages.mentioned(values, task)
    return max(named, key=len, default=None)
