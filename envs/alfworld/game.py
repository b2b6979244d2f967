"""A game as the native engine needs it: indexed, and with the names that the player sees."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from envs.alfworld.dialect import Dialect
from envs.alfworld.pddl import SIGNATURES, Problem, Unsupported


@dataclass(frozen=True, slots=True)
class Receptacle:
    type: str
    location: str
    openable: bool


class Game:
    """The fixed part of a game and its initial state. Episodes share one and never change it."""

    def __init__(self, problem: Problem, task: str, dialect: Dialect) -> None:
        self.goal = problem.goal
        self.task = task
        self.dialect = dialect
        facts = {predicate: sorted(problem.facts.get(predicate, ())) for predicate in SIGNATURES}
        names = display_names({entity for rows in facts.values() for row in rows for entity in row})
        self.rank = {name: rank for rank, name in enumerate(names.values())}
        """Where each name comes in a printed list."""

        def rows(predicate: str) -> list[tuple[str, ...]]:
            kinds = SIGNATURES[predicate]
            return [tuple(_name(names, *pair) for pair in zip(row, kinds, strict=True)) for row in facts[predicate]]

        def function(predicate: str) -> dict[str, str]:
            mapping = {row[0]: row[1] for row in rows(predicate)}
            if len(mapping) != len(facts[predicate]):
                raise Unsupported(f"something in it has two {predicate} facts")
            return mapping

        def members(predicate: str) -> dict[str, tuple[str, ...]]:
            groups = defaultdict(list)
            for member, group in rows(predicate):
                groups[group].append(member)
            return {group: tuple(found) for group, found in groups.items()}

        self.having = {
            predicate: frozenset(row[0] for row in rows(predicate))
            for predicate, signature in SIGNATURES.items()
            if len(signature) == 1
        }
        """Who has each property at the start, such as `heatable` or `iscool`."""
        types = function("receptacletype")
        self.receptacles = {
            name: Receptacle(types.get(name, ""), location, name in self.having["openable"])
            for name, location in function("receptacleatlocation").items()
        }
        self.object_types = function("objecttype")
        self.fits = frozenset(facts["cancontain"])
        """Pairs of a receptacle type and an object type."""
        self.receptacles_at = members("receptacleatlocation")
        self.objects_at = members("objectatlocation")
        self.contents = members("inreceptacle")
        self.nested = members("inreceptacleobject")
        if len(facts["atlocation"]) != 1:
            raise Unsupported("it does not have exactly one agent in one place")
        self.start = rows("atlocation")[0][1]
        if self.start in self.receptacles_at:
            raise Unsupported("its agent starts at a receptacle")


def display_names(ids: Iterable[str]) -> dict[str, str]:
    """Upstream's name for each id of the form `kind_bar_anything`, in id order. Numbers count down."""
    kinds = {
        entity: entity.partition("_bar_")[0] + ("basin" if "basin" in entity else "")
        for entity in sorted(ids)
        if "_bar_" in entity
    }
    left = Counter(kinds.values())
    names = {}
    for entity, kind in kinds.items():
        names[entity] = f"{kind} {left[kind]}"
        left[kind] -= 1
    return names


def _name(names: dict[str, str], entity: str, kind: str) -> str:
    if kind in ("agent", "otype", "rtype"):
        return entity
    if entity not in names:
        raise Unsupported(f"the id {entity!r} does not have the form Type_bar_anything")
    return names[entity]
