"""A private copy of the global random generators, for an environment that seeds or draws from them."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

from numpy.random import MT19937, get_bit_generator, set_bit_generator  # type: ignore[attr-defined]


class RandomState:
    """One environment's state of `random` and `np.random`. Episodes that take turns then share neither."""

    def __init__(self) -> None:
        self._python = random.Random(random.getrandbits(64)).getstate()
        self._numpy = MT19937(random.getrandbits(64))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """A context in which the global generators have this state."""
        python = random.getstate()
        numpy = get_bit_generator()
        random.setstate(self._python)
        set_bit_generator(self._numpy)
        try:
            yield
        finally:
            self._python = random.getstate()
            random.setstate(python)
            set_bit_generator(numpy)
