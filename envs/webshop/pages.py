"""The words of the shop's pages and actions, and what a shopper can read back from them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from envs.protocol import Observation, Turn

SEPARATOR = " [SEP] "
SEARCH = "search[<your query>]"
"""Stands for every search among a page's actions."""
BACK = "Back to Search"
PREV = "< Prev"
NEXT = "Next >"
BUY = "Buy Now"
SUB_PAGES = ("Description", "Features", "Reviews")
BUTTONS = (BACK, PREV, *SUB_PAGES, BUY)

_PRICE = re.compile(r", and price lower than [\d.]+ dollars$")


def click(label: str) -> str:
    """The action that clicks a label."""
    return f"click[{label.lower()}]"


def parse_action(action: str) -> tuple[str, str]:
    """An action's verb and argument. The verb is empty if nothing matches.

    Upstream matches verb[argument] with a greedy pattern, which takes quadratic time.
    """
    line = action.partition("\n")[0]
    close = line.rfind("]")
    opening = line.rfind("[", 0, max(0, close - 1))
    return (line[:opening], line[opening + 1 : close].lower()) if opening > 0 else ("", "")


def instruction(first: str) -> str:
    """The shopping instruction on the first page."""
    return SEPARATOR.join(first.split(SEPARATOR)[2:-1])


def queries(instruction: str) -> list[str]:
    """Searches to choose from where replies are constrained: the instruction without its price, then its options."""
    whole = " ".join(_PRICE.sub("", instruction).lower().replace("[", " ").replace("]", " ").split())
    head = whole.partition(": ")[0].rpartition(" with ")[0] if ": " in whole else ""
    return [f"search[{query}]" for query in (whole, head) if query]


def mentioned(values: Iterable[str], task: str) -> list[str]:
    """The option values that stand in an instruction as whole words."""
    return [value for value in values if value in task and re.search(rf"(?<!\w){re.escape(value)}(?!\w)", task)]


def body(text: str) -> str:
    """A page without the instruction that heads it."""
    if text.startswith("WebShop"):
        return "Search"
    return BACK + text.partition(SEPARATOR + BACK)[2] if text.startswith("Instruction:") else text


def results(page: Observation | Turn) -> list[str] | None:
    """The clicks that open the listed products, or None if this is no page of results."""
    return [*page.actions[page.actions.index(click(NEXT)) + 1 :]] if click(NEXT) in page.actions[:3] else None


def options(page: Observation | Turn) -> dict[str, list[str]] | None:
    """A product's options by name, or None if this is no product's page."""
    if click(BUY) not in page.actions:
        return None
    found: dict[str, list[str]] = {}
    clickable = {*page.actions}
    values = []
    for piece in body(_text(page)).split(SEPARATOR)[2:-7]:
        if click(piece) in clickable:
            values.append(piece)
        else:
            values = found.setdefault(piece, [])
    return found


@dataclass
class Trail:
    """What the pages do not show: which products were opened, and the options chosen for the open one."""

    opened: list[str] = field(default_factory=list)
    chosen: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, past: Sequence[Turn]) -> "Trail":
        trail = cls()
        for turn in past:
            verb, label = parse_action(turn.action)
            if verb != "click":
                continue
            if click(label) in (results(turn) or ()):
                trail = cls([*trail.opened, label])
            elif names := [name for name, values in (options(turn) or {}).items() if label in values]:
                trail.chosen[names[-1]] = label
        return trail


def _text(page: Observation | Turn) -> str:
    return page.text if isinstance(page, Observation) else page.observation
