"""A guard against a user's own `actors`, `envs` or `learner` hiding this project's packages of those names."""

import os
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from t2spo_ray.errors import ConfigError

PACKAGES = ("actors", "envs", "learner")


def require_own_packages(*, workers: bool = False) -> None:
    """Refuse to go on if something else would be imported. Ray's workers look in the working folder first.

    A plain folder hides nothing: Python prefers a package with an `__init__.py`, wherever it is on the path.
    """
    for name in PACKAGES:
        for spec in (find_spec(name), PathFinder.find_spec(name, [os.getcwd()]) if workers else None):  # noqa: PTH109
            if spec is None or spec.origin is None:
                continue
            found = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
            if not (found.parent / "t2spo_ray").is_dir():
                instead = "delete its __init__.py, " if found.is_dir() else ""
                raise ConfigError(
                    f"{found} hides t2spo-ray's own package `{name}`. Rename it, {instead}or run from another folder"
                )
