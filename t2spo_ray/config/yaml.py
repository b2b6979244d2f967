"""YAML as people write configs: a number keeps its spelling until its key's type is known."""

from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.scanner import Scanner

from t2spo_ray.errors import ConfigError


class Spelled(str):
    """A number or a date, as it was written. `0123456` is an integer to YAML, and a commit to `model.revision`."""

    value: Any
    """What YAML makes of it."""


class Word(str):
    """An unquoted `yes`, `no`, `on` or `off`, which is a text to YAML 1.2, and true or false to YAML 1.1."""


def load(content: str | bytes, *, mark_words: bool = True) -> Any:
    """The document, with its numbers and dates as `Spelled` texts, and any `Word` as such."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner = _Scanner
    yaml.Constructor = _Constructor if mark_words else SafeConstructor
    return yaml.load(content)


def resolved(tree: Any, *, typed: bool, option: str = "") -> Any:
    """The tree with each `Spelled` as its value if `typed`, and otherwise as a plain text.

    `option` names a free-form option, which has no type that could say what a `Word` means.
    """
    if isinstance(tree, dict):
        return {resolved(key, typed=typed): resolved(value, typed=typed, option=option) for key, value in tree.items()}
    if isinstance(tree, list):
        return [resolved(each, typed=typed, option=option) for each in tree]
    if isinstance(tree, Word) and option:
        raise ConfigError(f"{option}: {tree} could be a text or a flag. Write true or false, or '{tree}' in quotes")
    if isinstance(tree, Spelled) and typed:
        return tree.value
    return str(tree) if isinstance(tree, str) else tree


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

    def word(self, node: ScalarNode) -> str:
        return Word(node.value) if not node.style and node.value.lower() in ("yes", "no", "on", "off") else node.value


_Constructor.add_constructor("tag:yaml.org,2002:str", _Constructor.word)
for _kind in ("int", "float", "timestamp"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_kind}", _Constructor.spelled)
