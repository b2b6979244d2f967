"""What the config's sections have in common."""

import re
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationInfo, field_validator

_FILE = re.compile(r"(.+\.py)(?::(\w+))?")


def names_a_file(name: str) -> bool:
    """Whether a name has the form `FILE.py[:NAME]`."""
    return bool(_FILE.fullmatch(name))


def names_a_function(name: str) -> bool:
    """Whether a name has the form `FILE.py:NAME`."""
    return names_a_file(name) and not name.endswith(".py")


def split_file_name(name: str) -> tuple[str, str]:
    """The path and the name, which may be empty, of `FILE.py[:NAME]`."""
    match = _FILE.fullmatch(name)
    assert match
    return match[1], match[2] or ""


def merge(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """The settings of both trees. Where both have a key, `above` wins."""
    return below | {
        key: merge(below[key], value) if isinstance(value, dict) and isinstance(below.get(key), dict) else value
        for key, value in above.items()
    }


def packed_on_gpus(actors: Iterable[tuple[str, float]]) -> list[list[str]]:
    """The names on each GPU, of actors with their shares of one. The largest go first, to the first that has room."""
    cards: list[list[tuple[str, float]]] = []
    for name, share in sorted(actors, key=lambda actor: -actor[1]):
        if card := next((card for card in cards if sum(taken for _, taken in card) + share <= 1 + 1e-9), None):
            card.append((name, share))
        else:
            cards.append([(name, share)])
    return [[name for name, _ in card] for card in cards]


class Section(BaseModel):
    """A group of settings. It is frozen, and refuses unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        str_min_length=1,
        use_attribute_docstrings=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _a_flag_is_no_number(cls, value: object, info: ValidationInfo) -> object:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation not in (bool, bool | None):
            raise ValueError("this key does not take true or false")
        return value


class Resources(Section):
    """A section whose actors reserve hardware from Ray."""

    cpus: float = Field(0, ge=0)
    """CPUs that Ray reserves for each actor. With 0 the actors share them, which suits a single machine."""
    gpus: float = Field(0, ge=0, le=1)
    """GPUs for each actor; a fraction shares one. With 0 the actor computes on the CPU."""
    threads: int | None = Field(None, ge=1)
    """Torch threads in each actor. Unset: its `cpus`, or else its share of the machine's cores."""
    resources: dict[str, PositiveFloat] = {}
    """Ray's custom resources for each actor, which tie it to the nodes that offer them."""

    @property
    def demand(self) -> dict[str, float]:
        """The amounts that one actor reserves, under Ray's names for them."""
        return {name: size for name, size in {"CPU": self.cpus, "GPU": self.gpus, **self.resources}.items() if size}

    @field_validator("resources")
    @classmethod
    def _custom_only(cls, resources: dict[str, float]) -> dict[str, float]:
        if {"CPU", "GPU", "memory"} & resources.keys() or any(size > 1 and size % 1 for size in resources.values()):
            raise ValueError("name only custom resources, in whole numbers or fractions below 1")
        return resources
