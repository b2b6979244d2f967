"""How a WebShop state is worded for the policy and for the estimator."""

from collections.abc import Sequence

from envs.prompter import Prompter
from envs.protocol import Observation, Turn
from envs.webshop import pages
from envs.webshop.pages import SEARCH, Trail, click

COMPACT_RESULTS = 3
MAX_HISTORY_CHARS = 6000
"""Earlier pages are left out, oldest first, where they would take the page and its actions past this."""


class WebShopPrompter(Prompter):
    """The prompter for WebShop."""

    role = "You are an agent shopping in an online store, and you act by typing commands."

    def prompt(self, past: Sequence[Turn], now: Observation) -> str:
        if self.style != "compact":
            return super().prompt(past, now)
        trail = Trail.of(past)
        task = self._asked(past, now)
        listed = pages.results(now)
        if listed is not None:
            page = "Results: " + ", ".join(pages.parse_action(action)[1] for action in _unopened(listed, trail))
        elif (offered := pages.options(now)) is not None:
            fits = {name: "fits" if pages.mentioned(values, task) else "lacking" for name, values in offered.items()}
            states = fits | {name: f"{value} chosen" for name, value in trail.chosen.items()}
            page = "Product: " + ", ".join(f"{name} {state}" for name, state in states.items())
        else:
            page = "Search" if SEARCH in now.actions else "Details"
        return f"Task: {task}\nOpened: {len(trail.opened)}\n{page}"

    def task(self, first: str) -> str:
        return pages.instruction(first)

    def scene(self, text: str) -> str:
        return pages.body(text)

    def deeds(self, past: Sequence[Turn], now: Observation) -> list[str]:
        """The options chosen for the open product, which its page does not show."""
        offered = pages.options(now)
        if offered is None:
            return []
        chosen = Trail.of(past).chosen
        return [f"{name}: {chosen.get(name, 'not chosen')}" for name in offered]

    def identity(self, past: Sequence[Turn], now: Observation) -> str:
        """The page, and within a product's pages which product it is and the options chosen."""
        if SEARCH in now.actions or pages.results(now) is not None:
            return self.scene(now.text)
        trail = Trail.of(past)
        return repr((self.scene(now.text), trail.opened[-1:], sorted(trail.chosen.items())))

    def recent(self, past: Sequence[Turn], now: Observation) -> list[Turn]:
        """The last turns, with no page shown twice, since one can list hundreds of options."""
        later = self.scene(now.text)
        turns = []
        room = MAX_HISTORY_CHARS - len(later) - sum(map(len, now.actions))
        again = "(the same page as after this action)" if self.style == "shared" else "(the same page as next)"
        for turn in reversed(super().recent(past, now)):
            same = turn.observation == later
            room -= 0 if same else len(turn.observation)
            shown = again if same else turn.observation if room >= 0 else "(a long page)"
            turns.append(Turn(shown, turn.action))
            later = turn.observation
        return turns[::-1]

    def shown_actions(self, now: Observation) -> list[str]:
        return [action for action in now.actions if action != click("search")]

    def choices(self, past: Sequence[Turn], now: Observation) -> list[str]:
        """The commands to choose from. Like the compact prompt, they then leave out most results and option values."""
        task = self._asked(past, now)
        actions = self.shown_actions(now)
        if SEARCH in now.actions:
            return pages.queries(task)
        if self.style != "compact":
            return actions
        trail = Trail.of(past)
        listed = pages.results(now)
        if listed is not None:
            return [action for action in actions if action not in listed] + _unopened(listed, trail)
        values = {value for values in (pages.options(now) or {}).values() for value in values}
        shown = {*pages.mentioned(values, task)} - {*trail.chosen.values()}
        hidden = {*map(click, values - shown)} - {*map(click, pages.BUTTONS)}
        return [action for action in actions if action not in hidden]

    def command(self, action: str) -> str:
        return action.lower()

    def admits(self, command: str, now: Observation) -> bool:
        verb, argument = pages.parse_action(command)
        return verb == "search" or (verb == "click" and click(argument) in self.shown_actions(now))

    def _asked(self, past: Sequence[Turn], now: Observation) -> str:
        return self.task(past[0].observation if past else now.text).lower()


def _unopened(listed: list[str], trail: Trail) -> list[str]:
    return ([action for action in listed if action not in map(click, trail.opened)] or listed)[:COMPACT_RESULTS]
