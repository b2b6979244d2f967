"""One visit to the shop: the page that is open, and what each action does to it."""

import random
from collections.abc import Callable
from functools import partial

from jinja2.utils import htmlsafe_json_dumps

from envs.protocol import Observation
from envs.webshop.catalogue import Catalogue
from envs.webshop.goals import Goal
from envs.webshop.pages import BACK, BUY, NEXT, PREV, SEARCH, SEPARATOR, SUB_PAGES, click, parse_action
from t2spo_ray.types import Floats

PAGE_SIZE = 10

Links = dict[str, Callable[[], None]]


class Session:
    """One episode in the shop."""

    def __init__(self, catalogue: Catalogue, goal: Goal, prices: Floats, rng: random.Random) -> None:
        self._catalogue = catalogue
        self._goal = goal
        self._prices = prices
        self._rng = rng
        self._query = ""
        self._page = 1
        self._item = 0
        self._options: dict[str, str] = {}
        self._score: float | None = None
        self._home()

    def step(self, action: str) -> Observation:
        """The page after an action. Anything invalid shows the same page again."""
        verb, argument = parse_action(action)
        if verb == "search":
            self._results(argument, 1)
        elif verb == "click" and argument != "search" and argument in self._links:
            self._links[argument]()
        return self.observation

    @property
    def observation(self) -> Observation:
        actions = [SEARCH] * self._at_home + [click(label) for label in self._links]
        return Observation(self._text, actions, self._score or 0.0, self._score is not None, self._score == 1)

    def _home(self) -> None:
        self._show(["WebShop", "Instruction:", self._goal.instruction, "Search"], {"search": self._home})
        self._at_home = True

    def _results(self, query: str, page: int) -> None:
        found = self._catalogue.search(query, self._rng)
        if found is None:
            return
        self._query = query
        self._page = page
        self._options = {}
        turns = {PREV: page - 1, NEXT: page + 1} if page > 1 else {NEXT: page + 1}
        pieces = [f"Page {page} (Total results: {len(found)})", *turns]
        links: Links = {label.lower(): partial(self._results, query, other) for label, other in turns.items()}
        for number in found[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]:
            product = self._catalogue.product(number)
            pieces += [product.asin, product.title, product.price_tag]
            links[product.asin.lower()] = partial(self._product, number)
        self._show_inner(pieces, links)

    def _product(self, number: int) -> None:
        self._item = number
        product = self._catalogue.product(number)
        buttons: Links = {PREV.lower(): partial(self._results, self._query, self._page)}
        details: list[list[str]] = [[product.description], [f" {bullet}" for bullet in product.bullets], []]
        back: Links = {PREV.lower(): partial(self._product, number)}
        for label, texts in zip(SUB_PAGES, details, strict=True):
            buttons[label.lower()] = partial(self._show_inner, [PREV, *texts], back)
        buttons[BUY.lower()] = self._buy
        # A value that two options share selects the later one, and one that reads like a button is that button.
        choices = {
            value: partial(self._choose, name, value) for name, values in product.options.items() for value in values
        }
        options = [text for name, values in product.options.items() for text in (name, *values)]
        pieces = [PREV, *options, product.title, f"Price: {product.price_tag}", "Rating: N.A.", *SUB_PAGES, BUY]
        self._show_inner(pieces, buttons | choices | buttons)

    def _choose(self, name: str, value: str) -> None:
        self._options[name] = value

    def _buy(self) -> None:
        price = float(self._prices[self._item])
        score = self._catalogue.score(self._goal, self._item, [*self._options.values()], price)
        asin = self._catalogue.product(self._item).asin
        options = htmlsafe_json_dumps(self._options, sort_keys=True)
        self._show([_RECEIPT.format(asin=asin, options=options, score=score)], {})
        self._score = score

    def _show_inner(self, pieces: list[str], links: Links) -> None:
        home: Links = {BACK.lower(): self._home}
        self._show(["Instruction:", self._goal.instruction, BACK, *pieces], home | links | home)

    def _show(self, pieces: list[str], links: Links) -> None:
        self._text = SEPARATOR.join(piece.strip() for piece in pieces if not _is_dropped(piece))
        self._links = links
        self._at_home = False
        self._score = None


def _is_dropped(piece: str) -> bool:
    """Upstream's parser makes no node of an empty text, and turns blank lines into one that it skips."""
    return not piece or ("\n" in piece and not piece.strip(" \n\t\f\r"))


_RECEIPT = SEPARATOR.join(
    "Thank you for shopping with us!|Your code:|None|(Paste it in your MTurk interface.)|Purchased|asin|{asin}|options|"  # noqa: SIM905
    "{options}|attrs|None|category|None|query|None|product category|None|Target|asin|options|attrs|price upper|"
    "instuction text|category|product category|query|Goal|None|Reward|Your score (min 0.0, max 1.0)|{score}|"
    "Reward Details|None".split("|")
)
