"""The environment classes that ship with the project, and that `env.name` names as `NAME` or `NAME:ARGUMENT`."""

from importlib import import_module
from typing import Any

from envs.own import ClassSpec
from t2spo_ray.config import EnvConfig

CLASSES = {"recall": ("Recall", None), "gem": ("Gem", "id"), "openenv": ("OpenEnv", "url")}
"""By name, which is also its module's: the class, and the option that takes the argument."""


class BundledSpec(ClassSpec):
    """The spec of one of `CLASSES`."""

    def __init__(self, config: EnvConfig) -> None:
        super().__init__(config)
        self._file = config.name
        self._module, _, self._argument = config.name.partition(":")

    def facts(self) -> dict[str, object]:
        return {"class": self._class().__name__}

    def _class(self) -> type:
        return getattr(import_module(f"{__name__}.{self._module}"), CLASSES[self._module][0])

    def _options(self) -> dict[str, Any]:
        option = CLASSES[self._module][1]
        return super()._options() | ({option: self._argument} if option else {})
