"""Lets a user's project have folders named as our top-level packages are."""

import sys
from importlib import import_module
from pathlib import Path
from pkgutil import extend_path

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


def add_project(folder: Path) -> None:
    """Make a folder's modules importable. They come last, so that they hide no installed package and none of ours."""
    sys.path.append(str(folder))
    for name in PACKAGES:
        package = import_module(name)
        package.__path__[:] = extend_path(package.__path__, name)
