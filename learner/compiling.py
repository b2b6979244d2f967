"""`torch.compile`, set up to compile a function once for packs of every shape."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch.fx.experimental import _config as shape_rules

P = ParamSpec("P")
R = TypeVar("R")

ANY_SHAPE = {"backed_size_oblivious": True, "use_duck_shape": False}
"""Without these, a size of 1 gets its own code, and so do two sizes that were equal in the first call.

A model would soon reach torch's limit of 8 variants, and then run uncompiled. There is no public way to set them; an
error names a setting that torch has dropped.
"""


def compiled(function: Callable[P, R]) -> Callable[P, R]:
    """The function, compiled at its first call."""
    inner = torch.compile(function, dynamic=True)

    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        with shape_rules.patch(ANY_SHAPE):  # type: ignore[attr-defined]
            return inner(*arguments, **options)

    return call
