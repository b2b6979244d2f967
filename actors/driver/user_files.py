"""Finds the user's modules and data files that a run depends on, so that a resume can refuse an edit to them."""

import ast
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from actors.rollout.watching import is_the_users, relative, watch_files, watching
from t2spo_ray.config import GENERATED, Config, names_a_file, split_file_name
from t2spo_ray.config.schema import flatten
from t2spo_ray.modeling.hub import sha256


@contextmanager
def watching_files() -> Iterator[set[Path]]:
    """A context that gives a set. By the end it has the modules that were imported, and the files that were read."""
    files: set[Path] = set()
    watch_files()
    began = time.time()
    before = {*sys.modules}
    with watching() as effects:
        yield files
    files |= {
        file for file in map(Path, effects.files) if file.is_file() and file.stat().st_mtime <= began
    }  # no scratch
    for module in sys.modules.keys() - before:
        file = getattr(sys.modules[module], "__dict__", {}).get("__file__")  # a lazy module imports on `getattr`
        if isinstance(file, str):
            files.add(Path(file))


def fingerprints(config: Config, env_files: set[Path], algorithm_files: set[Path]) -> dict[str, dict[str, str]]:
    """By config key, the SHA-256 of each of the user's files. A path within the working folder is relative to it."""
    found: dict[str, set[Path]] = defaultdict(set)
    code = [("algorithm.name", config.algorithm.name), ("algorithm.loss", config.algorithm.loss)]
    found["warmstart.data"] = _existing(config.warmstart.data)
    for env in config.env.members().values():
        code += [("env.name", env.name), *(("env.reward", each) for each in env.rewards)]
        found["env.prompt"] |= _existing(env.prompt if env.prompt.endswith(".jinja") else None)
        for split, source in env.tasks:
            found[f"env.tasks.{split}"] |= _existing(source)
        env_files = env_files | _existing(*(str(value) for _, value in flatten(env.options)))
        data = Path(env.data or GENERATED).expanduser().absolute()  # it may move, and has a hash of its own
        under_data = {file for file in env_files if file.is_relative_to(data)}
        env_files -= under_data
        if names_a_file(env.name):
            found["env.data"] |= under_data
    env_files = env_files.difference(*found.values())
    for key, name in code:
        if names_a_file(name):
            seen = env_files if key.startswith("env.") else algorithm_files
            found[key] |= _with_imports({*_existing(split_file_name(name)[0]), *filter(is_the_users, seen)})
    return {key: {relative(file): sha256(file) for file in sorted(files)} for key, files in found.items()}


def _existing(*names: str | None) -> set[Path]:
    """The files among some settings' values."""
    paths = (os.path.expanduser(name) for name in names if name)  # noqa: PTH111
    return {Path(path).absolute() for path in paths if os.path.isfile(path)}  # noqa: PTH113


def _with_imports(files: set[Path]) -> set[Path]:
    """The files, and the user's modules that they can import. An import inside a function happens only in a worker."""
    waiting = [file for file in files if file.suffix == ".py"]
    for file in waiting:
        for module in _imported_by(file):
            if module not in files and is_the_users(module):
                files.add(module)
                waiting.append(module)
    return files


def _imported_by(file: Path) -> Iterator[Path]:
    """The paths that a file's import statements could mean."""
    with suppress(SyntaxError):  # a .py file may be read as data
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                level = getattr(node, "level", 0)
                roots = [file.parents[level - 1]] if level else [Path(each).absolute() for each in sys.path]
                package = getattr(node, "module", None) or ""
                for name in (package, *(f"{package}.{alias.name}" for alias in node.names)):
                    for root in roots if name else ():
                        path = root.joinpath(*name.split("."))
                        yield from (path.with_suffix(".py"), path / "__init__.py")
