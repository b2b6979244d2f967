"""The table of environments and adapters that `env.name` can name."""

import difflib
import inspect
from importlib.metadata import entry_points
from pkgutil import resolve_name

from envs.own import ClassSpec
from envs.spec import EnvSpec
from t2spo_ray.config import EnvConfig
from t2spo_ray.errors import ConfigError

ENVIRONMENTS = {
    "alfworld": "envs.alfworld.spec:AlfWorldSpec",
    "webshop": "envs.webshop.spec:WebShopSpec",
    "recall": "envs.bundled.recall:Recall",
    "gym": "envs.bundled.gym:Gym",
    "twx": "envs.bundled.textworld_express:TextWorldExpress",
    "gem": "envs.bundled.gem:Gem",
    "textarena": "envs.bundled.textarena:TextArena",
    "verifiers": "envs.bundled.verifiers:Verifiers",
    "openenv": "envs.bundled.openenv:OpenEnv",
}
"""By the NAME in `env.name=NAME[:ARGUMENT]`: an `EnvSpec`, or a class whose constructor takes the argument first."""
ENTRY_POINTS = "t2spo.envs"
"""The group of entry points by which an installed package adds to the table."""


def named_spec(config: EnvConfig) -> EnvSpec:
    """The spec of the environment that has `config.name` in the table."""
    name, _, argument = config.name.partition(":")
    kind = find(name)
    if issubclass(kind, EnvSpec):
        return kind(config)
    first = next(iter(inspect.signature(kind).parameters.values()), None)
    takes_argument = first is not None and first.default is first.empty and first.kind != first.VAR_KEYWORD
    if takes_argument != bool(argument):
        raise ConfigError(f"env.name: write {f'{name}:{first.name.upper()}' if first and takes_argument else name}")
    return ClassSpec(config, kind, {first.name: argument} if first and argument else {})


def find(name: str) -> type:
    """The class that has this name in the table."""
    if name in ENVIRONMENTS:
        return resolve_name(ENVIRONMENTS[name])
    added = entry_points(group=ENTRY_POINTS)
    if name in added.names:
        return added[name].load()
    known = [*ENVIRONMENTS, *sorted(added.names)]
    near = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, known, n=1))
    raise ConfigError(f"env.name: there is no environment {name!r}.{near} Use {', '.join(known)}, or a .py file")
