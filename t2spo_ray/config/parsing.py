"""Reads settings from YAML files and from `key=value` overrides, so that a value means the same in both."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

from pydantic.fields import FieldInfo
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.scanner import Scanner

from t2spo_ray.config.base import Section, merge
from t2spo_ray.config.schema import Config, Tree
from t2spo_ray.errors import ConfigError

AMBIGUOUS = ("yes", "no", "on", "off")
"""Unquoted, these are texts in YAML 1.2 and booleans in YAML 1.1."""
MAX_VALUES = 1 << 16
MAX_KEY_CHARS = 200
TAG = "tag:yaml.org,2002:"


def parse_file(content: bytes, origin: str, *, stored: bool = False) -> Tree:
    """The settings in a YAML file. `origin` names it in errors, and `stored` says that a run wrote it."""
    try:
        tree = _load(content, stored=stored)
    except (YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read {origin} as YAML: {error}") from error
    if not isinstance(tree, dict):
        raise ConfigError(f"{origin} must hold `key: value` lines, such as `extends: quickstart`")
    return nest(tree)


def parse_override(override: str) -> Tree:
    """The setting in a `key=value` text."""
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (key and equals):
        raise ConfigError(f"{override!r} is not of the form key=value, such as run.rounds=10")
    # A scalar stays as typed and is converted by its field's type, so that `wandb.name=007` keeps its zeros.
    if not (text in ("null", "Null", "NULL") or text.startswith(("[", "{")) or key.startswith(FREE_FORM)):
        return nest({key: text})
    try:
        return nest({key: _load(text, key)})
    except ConfigError:
        raise
    except (YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{key}: cannot read its value as YAML; write a list as [a,b]") from error


def nest(flat: Tree, prefix: str = "") -> Tree:
    """Turn `{"a.b": 1}` into `{"a": {"b": 1}}`, at any depth, but leave the value of a free-form option as written."""
    tree: Tree = {}
    for key, value in flat.items():
        if value is None and not prefix and key in Config.model_fields:
            continue  # a section whose lines are all commented out
        if isinstance(value, dict) and not f"{prefix}{key}.".startswith(FREE_FORM):
            value = nest(value, f"{prefix}{key}.")
        tree = merge(tree, reduce(lambda inner, name: {name: inner}, reversed(str(key).split(".")), value))
    return tree


def fields(section: type[Section], prefix: str = "") -> dict[str, FieldInfo]:
    """The fields of a section and of those inside it, by dotted key."""
    found: dict[str, FieldInfo] = {}
    for name, field in section.model_fields.items():
        inner = isinstance(field.default, Section)
        found |= fields(type(field.default), f"{prefix}{name}.") if inner else {prefix + name: field}
    return found


KEYS = fields(Config)
FREE_FORM = tuple(
    f"{key}." for key, field in KEYS.items() if field.annotation in (dict[str, Any], dict[str, dict[str, Any]])
)
"""The keys under these have no declared types, so their values get YAML's."""


def _load(content: str | bytes, key: str = "", *, stored: bool = False) -> Any:
    """The YAML value of a key, or of a whole config."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner = _Scanner
    root = yaml.compose(content)
    for place, node in _scalars(root, key):
        field = KEYS.get(place)
        if field and field.annotation in (str, str | None, tuple[str, ...]):
            if node.tag in (f"{TAG}int", f"{TAG}float", f"{TAG}timestamp"):  # such as the commit 0123456
                node.tag = f"{TAG}str"
        elif place.startswith(FREE_FORM) and not (stored or node.style) and node.value.lower() in AMBIGUOUS:
            word = node.value
            raise ConfigError(f"{place}: {word} could be a text or a flag. Write true or false, or '{word}' in quotes")
    return root and yaml.constructor.construct_document(root)


def _scalars(root: Node, key: str) -> Iterator[tuple[str, ScalarNode]]:
    """Each scalar value with its dotted key. An alias counts each time, since nested ones multiply."""
    found = [(key, root)]
    for place, node in found:
        if len(found) > MAX_VALUES:
            raise ValueError(f"with its anchors written out it has over {MAX_VALUES:,} values")
        if isinstance(node, ScalarNode):
            yield place, node
        elif isinstance(node, SequenceNode):
            found += [(place, item) for item in node.value]
        elif isinstance(node, MappingNode):
            for name, item in node.value:
                inner = f"{place}.{name.value}".lstrip(".") if name.tag == f"{TAG}str" else place
                found += [("", name), (inner[:MAX_KEY_CHARS], item)]


class _Scanner(Scanner):
    def fetch_value(self) -> None:
        """Also skip tabs after a colon, which YAML allows and ruamel's parser refuses."""
        super().fetch_value()
        while self.reader.peek() in " \t":
            self.reader.forward()
