"""Checks a user's class against the protocols, so that a member which nearly fits is refused and not ignored."""

import difflib
import dis
import inspect
import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from types import CodeType
from typing import Any

from envs import protocol
from envs.prompter import Prompter
from t2spo_ray.errors import ConfigError

METHODS = {
    name: method
    for each in vars(protocol).values()
    if getattr(each, "_is_protocol", False) and each.__module__ == protocol.__name__
    for name, method in vars(each).items()
    if inspect.isfunction(method) and not name.startswith("_")
}
"""The methods of all protocols, by name."""
SYNONYMS = {"judge": "score"}
ROW_NAMES = ("", "row", "task", "example", "sample", "item", "record", "data")
"""Names by which a reward function shows that it expects a row first."""


def require_contract(kind: type, required: type) -> None:
    """Refuse a member that has nearly a protocol's name, or its name and other arguments.

    `required` is `Playable` or `Agent`. A member that the class's own code uses is a helper, and may have any name.
    """
    unused = {"run"} if required is protocol.Playable else {"reset", "step", "tools", "expert", "end_episode"}
    methods = {name: method for name, method in METHODS.items() if name not in unused}
    for name, member in inspect.getmembers_static(kind):
        if name.startswith("_") or (is_helper(kind, name) and name not in methods.keys() - {"score"}):
            continue
        if name in methods and inspect.isfunction(member):
            _require_arguments(kind, name)
        elif (meant := _meant(name, member, [*methods])) and not hasattr(kind, meant):
            raise ConfigError(
                f"{kind.__name__}.{name} would never be used. If it is meant as `{meant}`, name it so; if it is not, "
                "begin its name with an underscore"
            )


def optional_methods(instance: object) -> frozenset[str]:
    """Which of the protocols' methods an object has. A `score` that its own class uses is a helper, and no judge."""
    # `tools` may be a property that works only after `reset`.
    found = frozenset(name for name in METHODS.keys() - {"tools"} if callable(getattr(instance, name, None)))
    kind: type = type(instance)
    return found - {"score"} if "score" in found and is_helper(kind, "score") else found


def takes_row_and_reply(function: Callable[..., Any]) -> bool:
    """Whether a reward function expects `(row, reply)`, and not another trainer's arguments.

    `(completion, answer)` would compare the row with the reply, and give 0 without an error. So the first parameter
    must be named as a row, or be read by key, or be the unused one of two.
    """
    try:
        signature = inspect.signature(function)
        first = next(iter(signature.bind("row", "reply").arguments))
    except (TypeError, ValueError):
        return False
    inner = inspect.unwrap(getattr(function, "func", function))  # within any `partial` and decorators
    code = getattr(inner if inspect.isroutine(inner) else inner.__call__, "__code__", None)
    if (
        not code
        or first.strip("_") in ROW_NAMES
        or signature.parameters[first].kind is inspect.Parameter.VAR_POSITIONAL
    ):
        return True
    steps = [step for each in _with_inner(code) for step in dis.get_instructions(each)]
    uses = [
        (steps[at + 1], steps[min(at + 2, len(steps) - 1)])
        for at, step in enumerate(steps)
        if re.search("LOAD_(FAST|DEREF)", step.opname) and first in step.argrepr.split(", ")
    ]
    by_key = (key.argval == "get" or (isinstance(key.argval, str) and "SUBSCR" in then.opname) for key, then in uses)
    return any(by_key) if uses else len(signature.parameters) == 2


@cache
def is_helper(kind: type, name: str) -> bool:
    """Whether the class's other methods use `self.NAME`."""
    functions = [each for own, each in inspect.getmembers_static(kind, inspect.isfunction) if own != name]
    codes = (code for each in functions for code in _with_inner(inspect.unwrap(each).__code__))
    pairs = (pair for code in codes for pair in pairwise(dis.get_instructions(code)))
    return any("self" in owner.argrepr and member.argval == name for owner, member in pairs)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _meant(name: str, member: object, methods: list[str]) -> str | None:
    """The protocol's member that this one resembles, in name and in kind."""
    if isinstance(member, type) and issubclass(member, Prompter):
        return "prompter"
    known = ["blocking"] if isinstance(member, bool) else methods if inspect.isfunction(member) else []
    near = difflib.get_close_matches(SYNONYMS.get(name, name).lower().removeprefix("is_"), known, n=1, cutoff=0.85)
    return near[0] if near else None


def _require_arguments(kind: type, name: str) -> None:
    expected = [*inspect.signature(METHODS[name]).parameters]
    try:
        inspect.signature(getattr(kind, name)).bind(*expected)
    except TypeError:
        raise ConfigError(
            f"{kind.__name__}.{name} is called as {name}({', '.join(expected)}), and takes other arguments. "
            "Change them, or rename the method if it means something else"
        ) from None
