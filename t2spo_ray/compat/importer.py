"""An import hook that applies the table of aliases. It imports nothing until a program asks for it."""

import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from t2spo_ray.compat.aliases import KEYWORDS, MEMBERS, MODULES, NAMES

_PARENTS = {name.rpartition(".")[0] for name in MODULES}
_AMENDED = ({*NAMES, *_PARENTS} | {key.partition(":")[0] for key in (*MEMBERS, *KEYWORDS)}) - {*MODULES}
"""Today's modules that must answer to a released name too."""
_BEFORE_PATCH: dict[tuple[ModuleType, str], object] = {}


def install() -> None:
    """Make the released names work in this process."""
    sys.meta_path.insert(0, _Finder())
    for name in _AMENDED & sys.modules.keys():  # the packages whose import led here
        _add_names(sys.modules[name])


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in MODULES:
            return ModuleSpec(name, _MovedLoader(), is_package=name in _PARENTS)
        if name in _AMENDED and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _AmendingLoader(name, spec.origin)
            return spec
        return None


class _MovedModule(ModuleType):
    """A released module. Writes go through too, so that a program can still patch a constant."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            home = importlib.import_module(MODULES[self.__name__])
            return [each for each in {*vars(home), *NAMES.get(self.__name__, ())} if not each.startswith("_")]
        if name.startswith("__"):
            raise AttributeError(name)
        return _look_up(self.__name__, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("__") or f"{self.__name__}.{name}" in MODULES:
            super().__setattr__(name, value)
        else:
            _BEFORE_PATCH.setdefault(place := _locate(self.__name__, name), getattr(*place, None))
            setattr(*place, value)

    def __delattr__(self, name: str) -> None:
        """Undo a patch, as pytest and `mock` do with a name that is not in the module's own dictionary."""
        setattr(*(place := _locate(self.__name__, name)), _BEFORE_PATCH.pop(place))


class _MovedLoader(Loader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _MovedModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        importlib.import_module(MODULES[module.__name__])

    def get_code(self, name: str) -> CodeType:
        """What `python -m` runs."""
        return compile(
            f"import runpy; runpy.run_module({MODULES[name]!r}, run_name='__main__', alter_sys=True)", name, "exec"
        )


class _AmendingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_names(module)
        for path, renamed in _entries(KEYWORDS, module).items():
            *classes, name = path.split(".")
            owner = functools.reduce(getattr, classes, module)
            setattr(owner, name, _accepting(getattr(owner, name), renamed))
        for path, renamed in _entries(MEMBERS, module).items():
            for old, new in renamed.items():
                setattr(kind := getattr(module, path), old, _member(kind, new))


def _entries(table: Mapping[str, dict[str, str]], module: ModuleType) -> dict[str, dict[str, str]]:
    prefix = f"{module.__name__}:"
    return {key.removeprefix(prefix): renamed for key, renamed in table.items() if key.startswith(prefix)}


def _add_names(module: ModuleType) -> None:
    def released(name: str) -> Any:
        if name in NAMES.get(module.__name__, ()) or f"{module.__name__}.{name}" in MODULES:
            return _look_up(module.__name__, name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = released


def _look_up(module: str, name: str) -> Any:
    if f"{module}.{name}" in MODULES:
        return importlib.import_module(f"{module}.{name}")
    return getattr(*_locate(module, name))


def _locate(module: str, name: str) -> tuple[ModuleType, str]:
    home, _, name = NAMES.get(module, {}).get(name, name).rpartition(":")
    return importlib.import_module(home or MODULES.get(module, module)), name


def _member(kind: type, new: str) -> object:
    if ":" in new:
        return pkgutil.resolve_name(new)
    if inspect.isfunction(method := getattr(kind, new, None)):
        return method  # as a function, so that Ray offers it on an actor's handle
    return property(lambda self: getattr(self, new), lambda self, value: setattr(self, new, value))


def _accepting(function: Callable[..., Any], renamed: Mapping[str, str]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **{renamed.get(key, key): value for key, value in keywords.items()})

    async def call_async(*arguments: Any, **keywords: Any) -> Any:
        return await call(*arguments, **keywords)

    return functools.wraps(function)(call_async if inspect.iscoroutinefunction(function) else call)
