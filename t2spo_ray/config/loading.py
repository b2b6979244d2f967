"""Reads a recipe and its dotted overrides into a `Config`."""

import difflib
import io
from collections.abc import Sequence
from functools import cache, reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, YAMLError

from t2spo_ray.config import Config, Section, yaml
from t2spo_ray.errors import ConfigError

Tree = dict[str, Any]
MAX_BYTES = 1 << 18
FREE_FORM = ("env.options.", "algorithm.options.")


def bundled() -> dict[str, Path]:
    """The bundled recipes' files, by name.

    They are found by path and not by import, since a user's working folder may have a `configs` of its own.
    """
    return {path.stem: path for path in sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))}


def load_config(recipe: str | Path | None = "quickstart", overrides: Sequence[str] = ()) -> Config:
    """The config from the defaults, a recipe (a bundled name or a path) and `key=value` overrides, in that order."""
    tree = {} if recipe is None else _read(_locate(str(recipe), Path()))
    return _validate(reduce(_merge, map(_parse_override, overrides), tree))


def override(config: Config, overrides: Sequence[str]) -> Config:
    """A copy of the config with `key=value` overrides."""
    return _validate(reduce(_merge, map(_parse_override, overrides), config.model_dump()))


def with_settings(config: Config, settings: Tree) -> Config:
    """A copy of the config with some values changed, given by dotted key."""
    return _validate(_merge(config.model_dump(), _nest(settings)))


def dump_config(config: Config) -> bytes:
    """The config as YAML."""
    tree = config.model_dump(mode="json")
    for section in ("env", "algorithm"):  # JSON would turn their numeric keys and dates into texts
        tree[section]["options"] = getattr(config, section).options
    YAML().dump(tree, content := io.BytesIO())
    return content.getvalue()


def parse_config(content: bytes, origin: str) -> Config:
    """The config that `dump_config` wrote. `origin` names the file in errors."""
    return _validate(_nest(_parse(content, origin)))


def _locate(recipe: str, base: Path) -> Path:
    recipes = bundled()
    if recipe in recipes:
        return recipes[recipe]
    if (path := base / Path(recipe).expanduser()).is_file():
        return path
    raise ConfigError(
        f"there is no recipe or file {recipe!r}.{_suggest(recipe, recipes)} Recipes: {', '.join(recipes)}"
    )


def _read(path: Path, within: tuple[Path, ...] = ()) -> Tree:
    if path.resolve() in within:
        raise ConfigError(f"{path} extends itself; remove one `extends` line")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(f"{path} is larger than {MAX_BYTES} bytes, the limit for a config")
        tree = _parse(path.read_bytes(), str(path))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error}") from error
    if (parent := tree.pop("extends", None)) is None:
        return _nest(tree)
    return _merge(_read(_locate(str(parent), path.parent), (*within, path.resolve())), _nest(tree))


def _parse(content: bytes, origin: str) -> Tree:
    try:
        tree = yaml.load(content)
    except (YAMLError, ValueError) as error:
        raise ConfigError(f"cannot read {origin} as YAML: {error}") from error
    if not isinstance(tree, dict):
        raise ConfigError(f"{origin} must hold `key: value` lines, such as `extends: quickstart`")
    return tree


def _parse_override(override: str) -> Tree:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (key and equals):
        raise ConfigError(f"{override!r} is not of the form key=value, such as run.rounds=10")
    # A scalar stays as typed and is converted by its field's type, so that `wandb.name=007` keeps its zeros.
    # Free-form options have no types here, so YAML's rules give them one.
    if not (text == "null" or text.startswith(("[", "{")) or key.startswith(FREE_FORM)):
        return _nest({key: text})
    try:
        return _nest({key: yaml.load(text)})
    except (YAMLError, ValueError) as error:
        raise ConfigError(f"{key}: cannot read {text!r} as YAML; write a list as [a,b]") from error


def _nest(flat: Tree, prefix: str = "") -> Tree:
    """Turn `{"a.b": 1}` into `{"a": {"b": 1}}`, at any depth, but leave the value of a free-form option as written."""
    tree: Tree = {}
    for key, value in flat.items():
        if value is None and not prefix and key in Config.model_fields:
            continue  # a section whose lines are all commented out
        if f"{prefix}{key}.".startswith(FREE_FORM):
            value = yaml.resolved(value, typed=True)
        elif isinstance(value, dict):
            value = _nest(value, f"{prefix}{key}.")
        else:
            value = yaml.resolved(value, typed=not _takes_text(f"{prefix}{key}"))
        tree = _merge(tree, reduce(lambda inner, name: {name: inner}, reversed(str(key).split(".")), value))
    return tree


@cache
def _takes_text(key: str) -> bool:
    field = fields(Config).get(key)
    return field is not None and field.annotation in (str, str | None, tuple[str, ...])


def _merge(below: Tree, above: Tree) -> Tree:
    return below | {
        key: _merge(below[key], value) if isinstance(value, dict) and isinstance(below.get(key), dict) else value
        for key, value in above.items()
    }


def _validate(tree: Tree) -> Config:
    if isinstance(algorithm := tree.get("algorithm"), dict) and algorithm.get("name") == "auto":
        # Whoever sets a key of `credit` means the algorithm that reads it.
        tree = _merge(tree, {"algorithm": {"name": "t2spo" if tree.get("credit") else "t2spo-graph"}})
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise ConfigError("\n".join(map(_explain, error.errors()))) from None


def _explain(problem: ErrorDetails) -> str:
    key, value = ".".join(map(str, problem["loc"])), problem["input"]
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        while isinstance(value, dict) and value:
            name, value = next(iter(value.items()))
            key += f".{name}"
        return f"unknown key {key}.{_suggest(key, list(fields(Config)))}"
    if problem["type"] == "model_type":
        inside = [name for name in fields(Config) if name.startswith(f"{key}.")]
        return f"{key} is a section, not a value; set one of its keys: {', '.join(inside)}"
    if problem["type"] == "value_error" and isinstance(value, dict):
        return message  # a rule about several keys, which names them itself
    if problem["type"] == "tuple_type":
        message = "write a list as [a,b]"
    return f"{key}: bad value {value!r}: {message}"


def fields(section: type[Section], prefix: str = "") -> dict[str, FieldInfo]:
    """The fields of a section and of those inside it, by dotted key."""
    found: dict[str, FieldInfo] = {}
    for name, field in section.model_fields.items():
        inner = isinstance(field.default, Section)
        found |= fields(type(field.default), f"{prefix}{name}.") if inner else {prefix + name: field}
    return found


def _suggest(typed: str, known: Sequence[str] | dict[str, Path]) -> str:
    near = difflib.get_close_matches(typed, known, n=1, cutoff=0.8)
    near = near or [name for name in known if name.split(".")[-1] == typed.split(".")[-1]]
    near = near or difflib.get_close_matches(typed, known, n=1, cutoff=0.5)
    return f" Did you mean {' or '.join(near)}?" if near else ""
