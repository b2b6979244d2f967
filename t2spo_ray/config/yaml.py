"""YAML as people write configs: a number keeps its spelling until its key's type is known."""

from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.scanner import Scanner


class Spelled(str):
    """A number or a date, as it was written. `0123456` is an integer to YAML, and a commit to `model.revision`."""

    value: Any
    """What YAML makes of it."""


def load(content: str | bytes) -> Any:
    """The document, with its numbers and dates as `Spelled` texts."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner, yaml.Constructor = _Scanner, _Constructor
    return yaml.load(content)


def resolved(tree: Any, *, typed: bool) -> Any:
    """The tree with each `Spelled` as its value if `typed`, and otherwise as a plain text."""
    if isinstance(tree, dict):
        return {resolved(key, typed=typed): resolved(value, typed=typed) for key, value in tree.items()}
    if isinstance(tree, list):
        return [resolved(each, typed=typed) for each in tree]
    if isinstance(tree, Spelled):
        return tree.value if typed else str(tree)
    return tree


class _Scanner(Scanner):
    def fetch_value(self) -> None:
        """Also skip tabs after the colon, which YAML allows and this parser does not."""
        super().fetch_value()
        while self.reader.peek() in " \t":
            self.reader.forward()


class _Constructor(SafeConstructor):
    def spelled(self, node: ScalarNode) -> Spelled:
        text = Spelled(node.value)
        text.value = SafeConstructor.yaml_constructors[node.tag](self, node)
        return text


for _kind in ("int", "float", "timestamp"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_kind}", _Constructor.spelled)
