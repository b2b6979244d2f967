"""Loads a user's code. Their project may have folders named as our top-level packages are."""

import runpy
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import extend_path
from typing import Any

from t2spo_ray.errors import ConfigError

ROOT = Path(__file__).parents[1]
PACKAGES = ("actors", "envs", "learner")


def import_ours() -> None:
    """Import our packages, whatever the working folder holds. The command and Ray's workers do this first."""
    sys.path.insert(0, str(ROOT))
    try:
        for name in PACKAGES:
            import_module(name)
    finally:
        del sys.path[0]


def prepare_worker() -> None:
    """Set up one of Ray's workers. Ray finds this by name, and a name in `actors` could be the user's."""
    import_ours()
    import_module("actors.backends.ray.internals").outlive_stop_signals()


def add_project(folder: Path) -> None:
    """Make a folder's modules importable. They come last, so that they hide no installed package and none of ours."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    for name in PACKAGES:
        package = import_module(name)
        package.__path__[:] = extend_path(package.__path__, name)


def require_extra(setting: str, extra: str, *modules: str) -> None:
    """Refuse a setting if one of these modules, which an extra installs, is missing."""
    for module in modules:
        if not find_spec(module):
            raise ConfigError(f"{setting} needs the {module} package. Install the `{extra}` extra on every node")


def load_attribute(key: str, name: str) -> Any:
    """The class or function that a setting names as `FILE.py:NAME`. The file can import its neighbours."""
    file, _, attribute = name.rpartition(":")
    path = Path(file).expanduser().absolute()
    add_project(path.parent)
    try:
        found = runpy.run_path(str(path)).get(attribute)
    except Exception as error:
        raise ConfigError(f"{key}: cannot load {file}: {error!r}") from error
    if not callable(found):
        raise ConfigError(f"{key}: {file} has no function or class {attribute}")
    return found
