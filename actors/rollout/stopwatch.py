"""Measures where a rollout worker's time goes."""

import time


class Stopwatch:
    """A context that may be entered several times at once. `seconds` is how long anyone was inside."""

    def __init__(self) -> None:
        self.inside = 0
        self._total = 0.0
        self._since = 0.0

    @property
    def seconds(self) -> float:
        return self._total + (time.monotonic() - self._since if self.inside else 0)

    def __enter__(self) -> None:
        if not self.inside:
            self._since = time.monotonic()
        self.inside += 1

    def __exit__(self, *_: object) -> None:
        if self.inside == 1:
            self._total = self.seconds
        self.inside -= 1
