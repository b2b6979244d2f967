"""Saves and restores the attributes of an algorithm that has no `save` of its own, without pickle."""

import json
import pickle
import warnings
from contextlib import suppress
from pathlib import Path

import joblib
import numpy as np

from t2spo_ray.errors import ConfigError

NOT_STATE = ("config", "options", "needs", "estimator", "_attributes")
VALUES = "attributes.json"
ARRAYS = "attributes.npz"
UNSAVED = "unsaved.txt"


class Attributes:
    """An object's attributes. Make this before they first change, so that it can tell state from constants."""

    def __init__(self, owner: object) -> None:
        self._owner = owner
        self._at_start = {name: _fingerprint(value) for name, value in self._items().items()}

    def save(self, folder: Path) -> None:
        """Write the attributes that are arrays or JSON data, and the names of any others that have changed."""
        items = self._items()
        arrays = {name: each for name, each in items.items() if isinstance(each, np.ndarray) and each.dtype != object}
        values = {name: each for name, each in items.items() if name not in arrays and _is_json(each)}
        changed = self._changed()
        (folder / VALUES).write_text(json.dumps({"values": values, "changed": sorted(changed), "all": [*items]}))
        np.savez(folder / ARRAYS, **arrays)  # type: ignore[arg-type]
        if unsaved := sorted(changed - arrays.keys() - values.keys()):
            message = (
                f"{type(self._owner).__name__} keeps state in self.{unsaved[0]}, which is no array or JSON data, so "
                "checkpoints lack it. Give the class the methods save(folder) and restore(folder)"
            )
            warnings.warn(message, stacklevel=1)
            (folder / UNSAVED).write_text(message)

    def restore(self, folder: Path) -> None:
        """Set the attributes to what `save` wrote. One that never changed stays, since it may come from an option."""
        if (folder / UNSAVED).exists():
            raise ConfigError(
                f"{(folder / UNSAVED).read_text()}. To go on without that state, delete {folder / UNSAVED}"
            )
        saved = json.loads((folder / VALUES).read_bytes())
        with np.load(folder / ARRAYS) as arrays:
            values = saved["values"] | dict(arrays)
        for name in self._changed().union(saved["changed"]):
            present = getattr(self._owner, name, None)
            if name not in saved["all"]:
                delattr(self._owner, name)
            elif isinstance(present, dict) and isinstance(values.get(name), dict):
                present.clear()  # in place, so that a `defaultdict` stays one
                present.update(values[name])
            elif name in values:
                setattr(self._owner, name, values[name])

    def _changed(self) -> set[str]:
        return {name for name, value in self._items().items() if _fingerprint(value) != self._at_start.get(name)}

    def _items(self) -> dict[str, object]:
        return {name: value for name, value in vars(self._owner).items() if name not in NOT_STATE}


def _fingerprint(value: object) -> object:
    """A hash of the value's content, or for such as a lambda or a socket, its identity."""
    if isinstance(value, dict):  # a `defaultdict` may hold a lambda
        value = dict(value)
    with suppress(pickle.PicklingError, TypeError, AttributeError):
        return joblib.hash(value)
    return id(value)


def _is_json(value: object) -> bool:
    """Whether JSON gives the value back as it is. It would turn a tuple into a list, and a key into a string."""
    with suppress(TypeError, ValueError):
        return bool(json.loads(json.dumps(value)) == value) or isinstance(value, float)
    return False
