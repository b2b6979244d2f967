"""Tools' JSON schemas with their references written out, for readers that do not follow `$ref`."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from t2spo_ray.types import ToolSchema

MAX_DEPTH = 4
"""References are followed this deep, since a schema may refer to itself."""


def without_references(tools: Sequence[ToolSchema]) -> list[ToolSchema]:
    """The tools, with each `$ref` into a tool's own parameters replaced by what it names."""
    return [_inlined(tool, tool.get("function", tool).get("parameters"), MAX_DEPTH) for tool in tools]


def _inlined(schema: Any, root: Any, depth: int) -> Any:
    if isinstance(schema, list):
        return [_inlined(item, root, depth) for item in schema]
    if not isinstance(schema, dict):
        return schema
    found = {
        key: _inlined(item, root, depth)
        for key, item in schema.items()
        if schema is not root or key not in ("$defs", "definitions")
    }
    if isinstance(parts := found.get("allOf"), list) and len(parts) == 1:  # as pydantic 1 wraps a reference
        found = found.pop("allOf")[0] | found
    if depth and isinstance(reference := found.get("$ref"), str) and reference.startswith("#"):
        named = reduce(
            lambda inner, name: inner.get(name) if isinstance(inner, dict) else None, reference.split("/")[1:], root
        )
        if isinstance(named, dict):
            del found["$ref"]
            return _inlined(named, root, depth - 1) | found
    return found
