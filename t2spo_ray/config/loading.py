"""Reads a recipe and its dotted overrides into a `Config`."""

import difflib
import io
from collections.abc import Collection, Iterable, Sequence
from functools import cache, reduce
from pathlib import Path

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, YAMLError

from t2spo_ray.config import Config, Section, yaml
from t2spo_ray.config.schema import Origin, Tree
from t2spo_ray.errors import ConfigError
from t2spo_ray.text import SECRET_NAME, SECRET_VALUE

DEFAULT_RECIPE = "quickstart"
MAX_BYTES = 1 << 18
FREE_FORM = ("env.options.", "env.mix.", "env.template_args.", "algorithm.options.")
REMOVED = (
    "algorithm.options.prior_gamma",
    "credit.eps",
    "credit.noise_floor",
    "estimator.counters",
    "estimator.encoder_cache",
    "estimator.max_distance",
    "learner.early_reference",
    "learner.max_skips",
    "run.stop_seconds",
    "wandb.timeout",
)
"""Keys that stored configs may have, and that no longer exist."""


def bundled() -> dict[str, Path]:
    """The bundled recipes' files, by name. The wheel has them in this folder, and a checkout in `configs/`."""
    here = Path(__file__)
    files = [*here.parent.glob("recipes/*.yaml")] or here.parents[2].glob("configs/*.yaml")
    return {path.stem: path for path in sorted(files)}


def load_config(recipe: str | Path | None = DEFAULT_RECIPE, overrides: Sequence[str] = ()) -> Config:
    """The config from the defaults, a recipe (a bundled name or a path) and `key=value` overrides, in that order."""
    files = [] if recipe is None else _read(_locate(str(recipe), Path()))
    ours = [path for path, _ in files if path in bundled().values()]
    base: Tree = reduce(_merge, [tree for path, tree in files if path in ours], {})
    typed: Tree = reduce(_merge, [tree for path, tree in files if path not in ours], {})
    return _validate(
        base, Origin(ours[-1].stem if ours else None, {}), [typed, *map(_parse_override, overrides)], check_secrets=True
    )


def override(config: Config, overrides: Sequence[str]) -> Config:
    """A copy of the config with `key=value` overrides."""
    return _validate(config.model_dump(), config.origin, map(_parse_override, overrides), check_secrets=True)


def with_settings(config: Config, settings: Tree) -> Config:
    """A copy of the config with some values changed, given by dotted key."""
    return _validate(config.model_dump(), config.origin, [_nest(settings)])


def over_stored(config: Config, stored: Config, stored_recipes: Collection[str | None]) -> Config:
    """The config of a resumed run: a key that the user did not set keeps its stored value.

    A bundled recipe can change between releases, so its values count as set only if it is new to the run. The
    default recipe never is, and nor is any if the run did not record its own.
    """
    origin = config.origin
    recipe: Tree = {}
    if stored_recipes and origin.recipe and origin.recipe not in (DEFAULT_RECIPE, *stored_recipes):
        recipe = reduce(_merge, [tree for _, tree in _read(bundled()[origin.recipe])])
    base = _merge(stored.model_dump(), {"run": {"accept_changes": ()}})  # consent is for one resume
    return _validate(_merge(base, recipe), origin, [origin.typed])


def refuse_secrets(settings: object, key: str = "") -> None:
    """Refuse a credential at any depth of some settings, since a run stores and logs its whole config."""
    if isinstance(settings, dict):
        for name, value in settings.items():
            refuse_secrets(value, f"{key}.{name}".lstrip("."))
    elif isinstance(settings, (list, tuple)):
        for value in settings:
            refuse_secrets(value, key)
    elif settings not in (None, "", True, False) and (SECRET_NAME.fullmatch(key) or SECRET_VALUE.search(str(settings))):
        raise ConfigError(
            f"{key} looks like a secret, and would be written to the run folder and to wandb. Have your code read it "
            "from an environment variable, or rename the option if it is none"
        )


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
    return _validate({}, Origin(None, {}), [_without_removed(_nest(_parse(content, origin, stored=True)))])


def _without_removed(stored: Tree) -> Tree:
    for key in REMOVED:
        *sections, name = key.split(".")
        reduce(lambda tree, section: tree.get(section, {}), sections, stored).pop(name, None)
    return stored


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
        is_stored = path.name == "config.yaml" and path.with_name("manifest.json").exists()
        tree = _parse(path.read_bytes(), str(path), stored=is_stored)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error}") from error
    parent = tree.pop("extends", None)
    extended = [] if parent is None else _read(_locate(str(parent), path.parent), (*within, path.resolve()))
    return [*extended, (path, _without_removed(_nest(tree)) if is_stored else _nest(tree))]


def _parse(content: bytes, origin: str, *, stored: bool) -> Tree:
    try:
        tree = yaml.load(content, mark_words=not stored)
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
    if not (text in ("null", "Null", "NULL") or text.startswith(("[", "{")) or key.startswith(FREE_FORM)):
        return _nest({key: text})
    try:
        value = yaml.load(text)
    except (YAMLError, ValueError) as error:
        raise ConfigError(f"{key}: cannot read its value as YAML; write a list as [a,b]") from error
    return _nest({key: value})


def _nest(flat: Tree, prefix: str = "") -> Tree:
    """Turn `{"a.b": 1}` into `{"a": {"b": 1}}`, at any depth, but leave the value of a free-form option as written."""
    tree: Tree = {}
    for key, value in flat.items():
        if value is None and not prefix and key in Config.model_fields:
            continue  # a section whose lines are all commented out
        if f"{prefix}{key}.".startswith(FREE_FORM):
            value = yaml.resolved(value, typed=True, option=f"{prefix}{key}")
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


def _validate(base: Tree, origin: Origin, typed: Iterable[Tree], *, check_secrets: bool = False) -> Config:
    """The config that has the `typed` settings over `base`."""
    changes: Tree = reduce(_merge, typed, {})
    if check_secrets:  # before anything else, since other errors quote the value
        refuse_secrets(changes)
    try:
        config = Config.model_validate(_merge(base, changes))
    except ValidationError as error:
        raise ConfigError("\n".join(map(_explain, error.errors()))) from None
    config._origin = Origin(origin.recipe, _merge(origin.typed, changes))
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
