"""The native engine: ALFWorld's rules and wording in plain Python."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from envs.alfworld.game import Game
from envs.protocol import Observation

Command = tuple[str, Callable[[], str]]
"""What to type, and the function that carries it out and returns the reply."""

_HELP = """Available commands:
  look:                             look around your current location
  inventory:                        check your current inventory
  go to (receptacle):               move to a receptacle
  open (receptacle):                open a receptacle
  close (receptacle):               close a receptacle
  take (object) from (receptacle):  take an object from a receptacle
  move (object) to (receptacle):  place an object in or on a receptacle
  examine (something):              examine a receptacle or an object
  use (object):                     use an object
  heat (object) with (receptacle):  heat an object using a receptacle
  clean (object) with (receptacle): clean an object using a receptacle
  cool (object) with (receptacle):  cool an object using a receptacle
  slice (object) with (object):     slice an object using a sharp object
"""

_OVERVIEW = "You are in the middle of a room. Looking quickly around you, you see {}."

_KNIVES = ("knifetype", "butterknifetype")

# verb -> (the property that it needs, the state that it gives, the state that it ends)
_TREATMENTS = {
    "clean": ("cleanable", "isclean", None),
    "heat": ("heatable", "ishot", "iscool"),
    "cool": ("coolable", "iscool", "ishot"),
}

# The first row whose states all hold describes an object.
_DESCRIPTIONS = (
    (("isclean", "ishot", "issliced"), "This is a hot and clean sliced {}."),
    (("isclean", "iscool", "issliced"), "This is a cool and clean sliced {}."),
    (("isclean", "issliced"), "This is a clean sliced {}."),
    (("ishot", "issliced"), "This is a hot sliced {}."),
    (("iscool", "issliced"), "This is a cool sliced {}."),
    (("isclean", "ishot"), "This is a hot and clean {}."),
    (("isclean", "iscool"), "This is a cool and clean {}."),
    (("ishot",), "This is a hot {}."),
    (("isclean",), "This is a clean {}."),
    (("iscool",), "This is a cold {}."),
    (("toggleable", "istoggled"), "This {} is on."),
    (("sliceable", "issliced"), "This is a sliced {}."),
    ((), "There's nothing special about {}."),
)


class Episode:
    """One play of a game."""

    def __init__(self, game: Game) -> None:
        self._game = game
        self._location = game.start
        self._held: str | None = None
        self._having = {predicate: set(names) for predicate, names in game.having.items()}
        self._contents = {name: set(game.contents.get(name, ())) for name in game.receptacles}
        self._objects_at = {place: set(game.objects_at.get(place, ())) for place in (game.start, *game.receptacles_at)}
        self._taken_from: set[tuple[str, str]] = set()
        self._appliances = {"microwavetype": "heat", "fridgetype": "cool"} | dict.fromkeys(game.dialect.sinks, "clean")
        self._targets = [name for name, found in game.receptacles.items() if found.type == game.goal.target_type]
        self._journeys = [
            (found.location, (f"go to {name}", partial(self._go, name))) for name, found in game.receptacles.items()
        ]
        self._commands = dict(self._admissible())

    def intro(self) -> Observation:
        room = _OVERVIEW.format(self._listing(self._game.receptacles))
        text = f"-= Welcome to TextWorld, ALFRED! =-\n\n{room}\n\nYour task is to: {self._game.task}"
        return Observation(text, sorted(self._commands))

    def step(self, action: str) -> Observation:
        if run := self._commands.get(action.strip()):
            text = run()
            self._commands = dict(self._admissible())
        else:
            text = "Nothing happens."
        won = self._won()
        return Observation(text, sorted(self._commands), reward=float(won), done=won, success=won)

    # What can be done

    def _admissible(self) -> Iterator[Command]:
        yield "look", self._look
        yield "inventory", self._inventory
        if self._game.dialect.has_help:
            yield "help", lambda: _HELP
        yield from [command for location, command in self._journeys if location != self._location]
        for receptacle in self._here():
            yield from self._commands_at(receptacle)
        if held := self._held:
            yield f"examine {held}", partial(self._describe_object, held)
            if self._game.object_types.get(held) in _KNIVES:
                for food in self._objects_at[self._location] & self._having["sliceable"]:
                    yield f"slice {food} with {held}", partial(self._slice, food, held)

    def _commands_at(self, name: str) -> Iterator[Command]:
        game = self._game
        held = self._held
        receptacle = game.receptacles[name]
        closed = self._is_closed(name)
        yield f"examine {name}", partial(self._describe_receptacle, name)
        if closed:
            yield f"open {name}", partial(self._open, name)
        elif receptacle.openable:
            yield f"close {name}", partial(self._close, name)
        for lamp in self._contents[name] & self._having["toggleable"]:
            yield f"use {lamp}", partial(self._use, lamp)
        if held is None:
            for item in () if closed else self._contents[name] & self._having["pickupable"]:
                yield f"take {item} from {name}", partial(self._take, item, name)
            return
        if not closed and (receptacle.type, game.object_types.get(held)) in game.fits:
            command = f"put {held} in/on {name}" if game.dialect.legacy else f"move {held} to {name}"
            yield command, partial(self._put, held, name)
        verb = self._appliances.get(receptacle.type)
        if verb and held in self._having[_TREATMENTS[verb][0]]:
            yield f"{verb} {held} with {name}", partial(self._treat, verb, held, name)

    def _here(self) -> Sequence[str]:
        return self._game.receptacles_at.get(self._location, ())

    def _is_closed(self, receptacle: str) -> bool:
        return receptacle in self._having["openable"] and receptacle not in self._having["opened"]

    # Commands that change the room

    def _go(self, receptacle: str) -> str:
        self._location = self._game.receptacles[receptacle].location
        place = self._location if self._game.dialect.legacy else receptacle
        return f"You arrive at {place}. {self._describe_receptacle(receptacle)}"

    def _open(self, receptacle: str) -> str:
        self._having["opened"].add(receptacle)
        return f"You open the {receptacle}. {self._describe_receptacle(receptacle)}"

    def _close(self, receptacle: str) -> str:
        self._having["opened"].remove(receptacle)
        return f"You close the {receptacle}."

    def _take(self, item: str, receptacle: str) -> str:
        self._held = item
        self._contents[receptacle].remove(item)
        self._objects_at[self._location].discard(item)
        self._taken_from.add((item, receptacle))
        return f"You pick up the {item} from the {receptacle}."

    def _put(self, item: str, receptacle: str) -> str:
        self._held = None
        self._contents[receptacle].add(item)
        self._objects_at[self._location].add(item)
        self._taken_from.discard((item, receptacle))
        if self._game.dialect.legacy:
            return f"You put the {item} in/on the {receptacle}."
        return f"You move the {item} to the {receptacle}."

    def _treat(self, verb: str, item: str, appliance: str) -> str:
        _, gained, lost = _TREATMENTS[verb]
        self._having[gained].add(item)
        if lost:
            self._having[lost].discard(item)
        return f"You {verb} the {item} using the {appliance}."

    def _use(self, lamp: str) -> str:
        self._having["istoggled"].add(lamp)
        return f"You turn on the {lamp}."

    def _slice(self, food: str, knife: str) -> str:
        self._having["issliced"].add(food)
        return f"You sliced the {food} with the {knife}."

    # Commands that only describe it

    def _look(self) -> str:
        here = self._here()
        if not here:
            return _OVERVIEW.format("nothing")  # Upstream lists the room only in the introduction.
        # Upstream means to list what lies on the floor, but knows "not in a receptacle" only of what was
        # taken out of one. It names such an object once for each receptacle that it left.
        loose = [item for item in self._objects_at[self._location] for name in here if (item, name) in self._taken_from]
        return f"You are facing the {_join(here)}. Next to it, you see {self._listing(loose)}."

    def _inventory(self) -> str:
        return f"You are carrying: a {self._held}." if self._held else "You are not carrying anything."

    def _describe_receptacle(self, name: str) -> str:
        if self._is_closed(name):
            return f"The {name} is closed."
        contents = self._listing(self._contents[name])
        if name in self._having["openable"]:
            return f"The {name} is open. In it, you see {contents}."
        return f"On the {name}, you see {contents}."

    def _describe_object(self, name: str) -> str:
        if name in self._having["isreceptacleobject"]:
            return f"This is a normal {name}. In it, you see {self._listing(self._game.nested.get(name, ()))}."
        matches = (text for states, text in _DESCRIPTIONS if all(name in self._having[state] for state in states))
        return next(matches).format(name)

    def _listing(self, names: Iterable[str]) -> str:
        return _join([f"a {name}" for name in sorted(names, key=self._game.rank.__getitem__)])

    # The goal

    def _won(self) -> bool:
        goal = self._game.goal
        types = self._game.object_types
        if goal.task_type == "look":
            lit = self._having["istoggled"] & self._having["toggleable"]
            return (
                self._held is not None
                and types.get(self._held) == goal.object_type
                and any(types.get(x) == goal.target_type for name in self._here() for x in self._contents[name] & lit)
            )
        states = _TREATMENTS[goal.task_type][:2] if goal.task_type in _TREATMENTS else ()
        needed = 2 if goal.task_type == "pick_two" else 1
        for target in self._targets:
            items = [item for item in self._contents[target] if types.get(item) == goal.object_type]
            if sum(all(item in self._having[state] for state in states) for item in items) >= needed:
                return True
        return False


def _join(items: Sequence[str]) -> str:
    if len(items) < 2:
        return items[0] if items else "nothing"
    return f"{', '.join(items[:-1])}, and {items[-1]}"
