"""A scripted player that sees only what a language model would: the text and the admissible commands."""

import random
import re
from collections.abc import Iterable

from envs.alfworld.tasks import APPLIANCES, SENTENCES
from envs.protocol import Observation
from t2spo_ray.errors import DataError

_NAME = r"\w+ \d+"
_CONTENTS = re.compile(rf"(?:On the ({_NAME}),|The ({_NAME}) is open\. In it,) you see (.*)\.")
_TOOK = re.compile(rf"You pick up the ({_NAME}) from the ({_NAME})\.")
_PUT = re.compile(rf"You (?:move|put) the ({_NAME}) (?:to|in/on) the ({_NAME})\.")
_TREATED = re.compile(rf"You (clean|heat|cool) the ({_NAME}) using")
_TAKE_COMMAND = re.compile(rf"take ({_NAME}) from ({_NAME})")
_PUT_COMMAND = re.compile(rf"(?:move|put) {_NAME} (?:to|in/on) ({_NAME})")


class Expert:
    """Searches the receptacles in random order, then does the task.

    Show `act` every observation of the episode. It learns what happened from the observation alone,
    so the caller is free to play another command than the one proposed.
    """

    def __init__(self, first: Observation, rng: random.Random) -> None:
        room, _, sentence = first.text.partition("Your task is to: ")
        self._task_type, self._item, self._target = parse_task(sentence.strip())
        self._rng = rng
        self._receptacles: list[str] = re.findall(_NAME, room)
        rng.shuffle(self._receptacles)

        self._contents: dict[str, list[str]] = {}
        self._visited: set[str] = set()
        self._lamp_places: list[str] = []
        self._treated: set[str] = set()
        self._refusals: set[tuple[str, str]] = set()  # (kind of receptacle, kind of object that it does not take)
        self._held: str | None = None
        self._held_from = ""

        self._actions: list[str] = []
        self._here: list[str] = []
        self._put_commands: dict[str, str] = {}

    def act(self, observation: Observation) -> str:
        """The next command, given the latest observation."""
        self._read_text(observation.text)
        self._read_commands(observation.actions)
        command = self._fetch() if self._held is None else self._carry(self._held)
        # Only a game that cannot be won, or whose sentence misstates its goal, leaves it without a plan.
        return command or self._rng.choice(observation.actions)

    # Keeping track

    def _read_text(self, text: str) -> None:
        if match := _CONTENTS.search(text):
            self._contents[match[1] or match[2]] = re.findall(_NAME, match[3])
        elif match := _TOOK.match(text):
            self._held = match[1]
            self._held_from = match[2]
            self._contents[match[2]] = [item for item in self._contents.get(match[2], []) if item != match[1]]
        elif _PUT.match(text):
            self._held = None  # The take commands now show where it went.
        elif match := _TREATED.match(text):
            if match[1] == self._task_type:
                self._treated.add(match[2])
            elif {match[1], self._task_type} == {"heat", "cool"}:
                self._treated.discard(match[2])

    def _read_commands(self, actions: list[str]) -> None:
        self._actions = actions
        self._here = [name for name in self._receptacles if f"examine {name}" in actions]
        self._visited.update(self._here)
        self._put_commands = {match[1]: match[0] for match in map(_PUT_COMMAND.fullmatch, actions) if match}
        if self._lamp_command():
            self._lamp_places = self._here
        takes = [match for match in map(_TAKE_COMMAND.fullmatch, actions) if match]
        for name in self._here:
            if f"open {name}" in actions:
                continue
            if self._held is None:
                self._contents[name] = [match[1] for match in takes if match[2] == name]
            elif name not in self._put_commands:
                self._refusals.add((_kind(name), _kind(self._held)))

    # Deciding

    def _fetch(self) -> str | None:
        home = self._home()
        delivered = self._wanted_in(home) if home else []
        known = [
            (item, name)
            for name in self._nearest_first(self._receptacles)
            for item in self._wanted_in(name)
            if item not in delivered
        ]
        if known:
            item, name = min(known, key=lambda found: found[0] not in self._treated)
            return self._approach([name]) or f"take {item} from {name}"
        return self._approach(name for name in self._receptacles if name not in self._contents)

    def _carry(self, held: str) -> str | None:
        if _kind(held) != self._item:
            fitting = [name for name in self._receptacles if (_kind(name), _kind(held)) not in self._refusals]
            return self._put_in(
                sorted(fitting, key=lambda name: (name not in self._put_commands, name != self._held_from))
            )
        if self._task_type == "look":
            unvisited = [name for name in self._receptacles if name not in self._visited]
            return self._lamp_command() or self._approach(self._lamp_places or unvisited)
        if self._task_type in APPLIANCES and held not in self._treated:
            appliances = self._of_kind(APPLIANCES[self._task_type])
            return self._first_admissible(
                [f"{self._task_type} {held} with {name}" for name in appliances]
                + [f"go to {name}" for name in appliances]
            )
        home = self._home()
        return self._put_in([home] if home else self._of_kind(self._target))

    def _put_in(self, receptacles: list[str]) -> str | None:
        best = self._nearest_first(receptacles)[:1]
        return self._approach(best) or (self._put_commands.get(best[0]) if best else None)

    def _approach(self, receptacles: Iterable[str]) -> str | None:
        """The next step towards standing at the nearest of them with it open; None once there."""
        best = self._nearest_first(receptacles)[:1]
        return self._first_admissible(f"{verb} {name}" for name in best for verb in ("go to", "open"))

    def _home(self) -> str | None:
        """Where the first of two objects already lies."""
        if self._task_type != "pick_two":
            return None
        return next((name for name in self._of_kind(self._target) if self._wanted_in(name)), None)

    def _wanted_in(self, receptacle: str) -> list[str]:
        return [item for item in self._contents.get(receptacle, ()) if _kind(item) == self._item and item != self._held]

    def _lamp_command(self) -> str | None:
        return next((action for action in self._actions if action.startswith(f"use {self._target} ")), None)

    def _of_kind(self, kind: str) -> list[str]:
        return [name for name in self._receptacles if _kind(name) == kind]

    def _nearest_first(self, receptacles: Iterable[str]) -> list[str]:
        return sorted(receptacles, key=lambda name: name not in self._here)

    def _first_admissible(self, commands: Iterable[str]) -> str | None:
        return next((command for command in commands if command in self._actions), None)


def _kind(name: str) -> str:
    return name.partition(" ")[0]


def parse_task(sentence: str) -> tuple[str, str, str]:
    """A task's type, its object and its destination."""
    for task_type, templates in SENTENCES.items():
        for template in templates:
            pattern = template.replace(".", r"\.").format(item=r"(\w+)", target=r"(\w+)")
            if match := re.fullmatch(pattern, sentence):
                return task_type, match[1], match[2]
    raise DataError(
        f"The scripted ALFWorld player cannot read the task {sentence!r}. "
        "It needs games whose sentences follow ALFWorld's templates, as the standard download's do."
    )
