"""The example's hallway, which waits at a gate and signs a book, so that a test can steer a run and see who played."""

import os
import time
from pathlib import Path

from examples.hallway import Hallway


class Gated(Hallway):
    blocking = True

    def __init__(self, data, gate):
        super().__init__(int(Path(data, "rooms").read_text()))
        self.gate = Path(gate)

    def step(self, action):
        (self.gate / f"player-{os.getpid()}").touch()
        while (self.gate / "closed").exists():
            time.sleep(0.05)
        return super().step(action)
