"""Reads a recipe and its dotted overrides into a `Config`."""

import difflib
import io
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML

from t2spo_ray.config import Config
from t2spo_ray.config.base import merge
from t2spo_ray.config.migration import REMOVED, migrated
from t2spo_ray.config.parsing import FREE_FORM, fields, nest, parse_file, parse_override
from t2spo_ray.config.schema import Origin, Tree, flatten
from t2spo_ray.errors import ConfigError
from t2spo_ray.text import MIN_SECRET_CHARS, SECRET_VALUE, is_secret, without_secrets

DEFAULT_RECIPE = "quickstart"
MAX_BYTES = 1 << 18


def bundled() -> dict[str, Path]:
    """The bundled recipes' files, by name. The wheel has them in this folder, and a checkout in `configs/`."""
    here = Path(__file__)
    files = [*here.parent.glob("recipes/*.yaml")] or here.parents[2].glob("configs/*.yaml")
    return {path.stem: path for path in sorted(files)}


def load_config(recipe: str | Path | None = DEFAULT_RECIPE, overrides: Sequence[str] = ()) -> Config:
    """The config from the defaults, a recipe (a bundled name or a path) and `key=value` overrides, in that order."""
    files = [] if recipe is None else _read(_locate(str(recipe), Path()))
    origin = Origin()
    for path, settings in files:
        if path in bundled().values():
            origin = Origin(path.stem, merge(origin.given, settings))
        else:
            origin = _with_users(origin, settings, deliberate=not _is_stored(path))
    return _overridden(origin, overrides)


def override(config: Config, overrides: Sequence[str]) -> Config:
    """A copy of the config with `key=value` overrides, as if they had been given to `load_config`."""
    return _overridden(_origin(config), overrides)


def with_settings(config: Config, settings: Tree) -> Config:
    """A copy of the config with values that the program has chosen, given by dotted key."""
    return _validate(_with_users(_origin(config), nest(settings), deliberate=False))


def over_stored(config: Config, stored: Config, stored_recipes: Collection[str | None]) -> Config:
    """The config of a resumed run: a key that the user did not set keeps its stored value.

    A bundled recipe can change between releases, so its values count as set only if it is new to the run. The
    default recipe never is, and nor is any if the run did not record its own.
    """
    origin = config.origin
    recipe: Tree = {}
    if stored_recipes and origin.recipe and origin.recipe not in (DEFAULT_RECIPE, *stored_recipes):
        recipe = reduce(merge, [tree for _, tree in _read(bundled()[origin.recipe])])
    base = merge(stored.model_dump(), {"run": {"accept_changes": ()}})  # consent is for one resume
    return _validate(replace(origin, given=reduce(merge, [base, recipe, origin.typed])))


def refuse_secrets(settings: object, key: str = "") -> None:
    """Refuse a credential at any depth of some settings, since a run stores and logs its whole config."""
    if isinstance(settings, dict):
        for name, value in settings.items():
            refuse_secrets(value, f"{key}.{name}".lstrip("."))
    elif isinstance(settings, (list, tuple)):
        for before, value in pairwise(["", *settings]):
            refuse_secrets(value, key)
            # As in a command's arguments, or in a header that is a pair.
            if isinstance(before, str) and len(str(value)) >= MIN_SECRET_CHARS and is_secret(before, str(value)):
                refuse_secrets(value, f"{key}.{before}")
    elif settings not in (None, "", True, False) and _holds_secret(key, str(settings)):
        raise ConfigError(
            f"{key} looks like a secret, and would be written to the run folder and to wandb. Have your code read it "
            "from an environment variable, or rename the option if it is none"
        )


def _holds_secret(key: str, text: str) -> bool:
    is_free_form = key.startswith(FREE_FORM)  # a folder's name may happen to contain a weak password
    return bool(is_secret(key, text) or SECRET_VALUE.search(text) or (is_free_form and without_secrets(text) != text))


def dump_config(config: Config) -> bytes:
    """The config as YAML."""
    tree = config.model_dump(mode="json")
    for section, name, _ in (key.split(".") for key in FREE_FORM):
        tree[section][name] = getattr(getattr(config, section), name)  # JSON turns numeric keys and dates into texts
    content = io.BytesIO()
    YAML().dump(tree, content)
    return content.getvalue()


def parse_config(content: bytes, origin: str) -> Config:
    """The config that `dump_config` wrote, in any release. `origin` names the file in errors."""
    return _validate(Origin(given=migrated(parse_file(content, origin, stored=True))))


def _locate(recipe: str, base: Path) -> Path:
    recipes = bundled()
    if recipe in recipes:
        return recipes[recipe]
    path = base / Path(recipe).expanduser()
    if path.is_file():
        return path
    raise ConfigError(
        f"there is no recipe or file {recipe!r}.{_suggest(recipe, recipes)} Recipes: {', '.join(recipes)}"
    )


def _read(path: Path, within: tuple[Path, ...] = ()) -> list[tuple[Path, Tree]]:
    """The settings in a file and in those that it extends, each with its path. The file's own come last."""
    if path.resolve() in within:
        raise ConfigError(f"{path} extends itself; remove one `extends` line")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(f"{path} is larger than {MAX_BYTES} bytes, the limit for a config")
        tree = parse_file(path.read_bytes(), str(path), stored=_is_stored(path))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error}") from error
    parent = tree.pop("extends", None)
    extended = [] if parent is None else _read(_locate(str(parent), path.parent), (*within, path.resolve()))
    return [*extended, (path, migrated(tree) if _is_stored(path) else tree)]


def _is_stored(path: Path) -> bool:
    """Whether a file is the config in a run folder."""
    return path.name == "config.yaml" and path.with_name("manifest.json").exists()


def _overridden(origin: Origin, overrides: Sequence[str]) -> Config:
    return _validate(_with_users(origin, reduce(merge, map(parse_override, overrides), {}), deliberate=True))


def _with_users(origin: Origin, settings: Tree, *, deliberate: bool) -> Origin:
    """The origin with one more layer of a user's settings: a file, or all the overrides."""
    if deliberate:  # before anything else, since other errors quote the value
        refuse_secrets(settings)
    keys = {key for key, _ in flatten(settings)}
    chosen = dict(flatten(origin.given)).get("algorithm.name", Config().algorithm.name)
    # A file's keys were meant for the file's algorithm, so `algorithm.name=grpo` over it is a fine baseline.
    is_other_algorithm = dict(flatten(settings)).get("algorithm.name", chosen) != chosen
    earlier = frozenset() if is_other_algorithm else origin.deliberate
    given = merge(origin.given, settings)
    return Origin(origin.recipe, given, merge(origin.typed, settings), earlier | keys if deliberate else earlier)


def _origin(config: Config) -> Origin:
    """The config's origin, with any change that `model_copy` has made since."""
    loaded = _validate(config.origin).model_dump()
    return replace(config.origin, given=merge(config.origin.given, _changes(loaded, config.model_dump())))


def _changes(before: Tree, after: Tree) -> Tree:
    return {
        key: _changes(before[key], value) if isinstance(value, dict) and isinstance(before.get(key), dict) else value
        for key, value in after.items()
        if key not in before or before[key] != value
    }


def _validate(origin: Origin) -> Config:
    try:
        config = Config.model_validate(origin.given)
    except ValidationError as error:
        raise ConfigError("\n".join(map(_explain, error.errors()))) from None
    config._origin = origin
    return config


def _explain(problem: ErrorDetails) -> str:
    key = ".".join(map(str, problem["loc"]))
    value = problem["input"]
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        while isinstance(value, dict) and value:
            name, value = next(iter(value.items()))
            key += f".{name}"
        if key in REMOVED:
            return f"{key} no longer exists; remove it. CHANGELOG.md says what holds instead"
        return f"unknown key {key}.{_suggest(key, list(fields(Config)))}"
    if problem["type"] == "model_type":
        inside = [name for name in fields(Config) if name.startswith(f"{key}.")]
        return f"{key} is a section, not a value; set one of its keys: {', '.join(inside)}"
    if problem["type"] == "value_error" and isinstance(value, dict):
        return message  # a rule about several keys, which names them itself
    if problem["type"] == "tuple_type":
        message = "write a list as [a,b]"
    return f"{key}: bad value {value!r}: {message}"


def _suggest(typed: str, known: Sequence[str] | dict[str, Path]) -> str:
    near = difflib.get_close_matches(typed, known, n=1, cutoff=0.8)
    near = near or [name for name in known if name.split(".")[-1] == typed.split(".")[-1]]
    near = near or difflib.get_close_matches(typed, known, n=1, cutoff=0.5)
    return f" Did you mean {' or '.join(near)}?" if near else ""
