"""Reads and writes ALFWorld's PDDL problems: the facts of a room, and one of six goals."""

import re
from collections import defaultdict
from dataclasses import dataclass

Facts = dict[str, set[tuple[str, ...]]]
"""The arguments for which each predicate holds, all in lower case."""


class Malformed(ValueError):
    """The text is not a PDDL problem. No engine can play it."""


class Unsupported(ValueError):
    """The game may be sound, but it uses something that the native engine does not implement."""


@dataclass(frozen=True)
class Goal:
    task_type: str
    """One of pick, look, clean, heat, cool and pick_two."""
    object_type: str
    target_type: str
    """The type of the receptacle to fill, or of the lamp to look under."""


@dataclass(frozen=True)
class Problem:
    facts: Facts
    goal: Goal


SIGNATURES = {
    "atlocation": ("agent", "location"),
    "cancontain": ("rtype", "otype"),
    "inreceptacle": ("object", "receptacle"),
    "inreceptacleobject": ("object", "object"),
    "objectatlocation": ("object", "location"),
    "objecttype": ("object", "otype"),
    "receptacleatlocation": ("receptacle", "location"),
    "receptacletype": ("receptacle", "rtype"),
    **dict.fromkeys(("openable", "opened"), ("receptacle",)),
    **dict.fromkeys(("pickupable", "cleanable", "heatable", "coolable", "sliceable", "toggleable"), ("object",)),
    **dict.fromkeys(("isreceptacleobject", "isclean", "ishot", "iscool", "issliced", "istoggled"), ("object",)),
}

# The domain's actions name these types, so a problem declares them whether or not its room has one.
_DOMAIN_CONSTANTS = {
    "sinkbasintype": "rtype",
    "microwavetype": "rtype",
    "fridgetype": "rtype",
    "knifetype": "otype",
    "butterknifetype": "otype",
}


def _placed(conditions: str) -> str:
    return f"(exists (?r - receptacle) (exists (?o - object) (and {conditions})))"


def _treated(able: str, state: str) -> str:
    return _placed(f"({able} ?o) (objecttype ?o OBJECT) (receptacletype ?r TARGET) ({state} ?o) (inreceptacle ?o ?r)")


_GOALS = {
    "pick": _placed("(inreceptacle ?o ?r) (objecttype ?o OBJECT) (receptacletype ?r TARGET)"),
    "look": "(exists (?ot - object ?r - receptacle ?a - agent ?l - location) (and (objecttype ?ot TARGET)"
    " (toggleable ?ot) (istoggled ?ot) (receptacleatlocation ?r ?l) (atlocation ?a ?l) (inreceptacle ?ot ?r)))"
    " (exists (?o - object ?a - agent) (and (objecttype ?o OBJECT) (holds ?a ?o)))",
    "clean": _treated("cleanable", "isclean"),
    "heat": _treated("heatable", "ishot"),
    "cool": _treated("coolable", "iscool"),
    "pick_two": "(exists (?r - receptacle) (exists (?o1 - object) (and (objecttype ?o1 OBJECT)"
    " (receptacletype ?r TARGET) (inreceptacle ?o1 ?r) (exists (?o2 - object) (and (not (= ?o1 ?o2))"
    " (objecttype ?o2 OBJECT) (receptacletype ?r TARGET) (inreceptacle ?o2 ?r))))))",
}


def normalize(text: str) -> str:
    """PDDL without what its parser ignores: comments, case and layout."""
    return " ".join(re.sub(r";.*", "", text).lower().replace("(", " ( ").replace(")", " ) ").split())


def _goal_pattern(formula: str) -> re.Pattern[str]:
    pattern = re.escape(normalize(f"(and {formula})))"))
    for slot in ("object", "target"):
        marker = re.escape(f"@{slot}")
        pattern = pattern.replace(marker, rf"(?P<{slot}>[\w-]+)", 1).replace(marker, f"(?P={slot})")
    return re.compile(pattern)


_GOAL_PATTERNS = {
    task_type: _goal_pattern(formula.replace("OBJECT", "@object").replace("TARGET", "@target"))
    for task_type, formula in _GOALS.items()
}
_SECTIONS = re.compile(r"\( define .*?\( :init (.*?)\) \( :goal (.*)")
_NUMERIC_FACT = re.compile(r"\( = \( [^()]*\) [^()]*\) ")
_FACT = re.compile(r"\( ([^()]+) \) ")


def sections(text: str) -> tuple[str, str]:
    """A problem's normalized facts and goal."""
    text = normalize(text)
    if text.count("(") != text.count(")"):
        raise Malformed("the brackets of its PDDL problem do not balance")
    match = _SECTIONS.match(text)
    if not match:
        raise Malformed("its PDDL problem has no :init section followed by a :goal")
    return match[1], match[2]


def parse(text: str) -> Problem:
    """The problem in a PDDL text."""
    init, goal = sections(text)
    init = _NUMERIC_FACT.sub("", init)  # Distances and costs only guide planners.
    if _FACT.sub("", init):
        raise Unsupported("its initial state is not a plain list of facts")
    facts: Facts = defaultdict(set)
    for fact in set(_FACT.findall(init)):
        predicate, *arguments = fact.split()
        if predicate not in SIGNATURES:
            raise Unsupported(f"its initial state uses the predicate {predicate!r}")
        if len(arguments) != len(SIGNATURES[predicate]):
            raise Malformed(f"the fact ({fact}) has the wrong number of arguments")
        facts[predicate].add(tuple(arguments))
    for task_type, pattern in _GOAL_PATTERNS.items():
        if match := pattern.fullmatch(goal):
            return Problem(dict(facts), Goal(task_type, match["object"], match["target"]))
    raise Unsupported("its goal is none of the six task types")


def write(problem: Problem) -> str:
    """The problem as PDDL that upstream's domain completes."""
    facts = sorted((predicate, *arguments) for predicate, rows in problem.facts.items() for arguments in rows)
    types = dict(_DOMAIN_CONSTANTS)
    for predicate, *arguments in facts:
        types.update(zip(arguments, SIGNATURES[predicate], strict=True))
    goal = problem.goal
    formula = _GOALS[goal.task_type].replace("OBJECT", goal.object_type).replace("TARGET", goal.target_type)
    return "\n".join(
        [
            "(define (problem generated) (:domain alfred)",
            "(:objects",
            *(f"  {name} - {kind}" for name, kind in types.items()),
            ")",
            "(:init",
            *(f"  ({' '.join(fact)})" for fact in facts),
            ")",
            f"(:goal (and {formula})))",
        ]
    )
