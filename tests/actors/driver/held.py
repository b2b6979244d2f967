"""Algorithms that wait in one round, so that a test can strike at a known point of a run. They change no result."""

import os
from pathlib import Path

from t2spo_ray.method.gae import T2SPOGAE
from t2spo_ray.method.t2spo import T2SPO
from tests.servers import until


class Holding:
    """Waits while the folder `$HOLD` has a file `round-N`, and meanwhile has a file `held` there."""

    def advantages(self, batch):
        if folder := os.environ.get("HOLD"):
            gate = Path(folder, f"round-{batch.episodes[0].assignment.round}")
            if gate.exists():
                Path(folder, "held").touch()
                until(lambda: not gate.exists())
        return super().advantages(batch)


class Default(Holding, T2SPOGAE):
    pass


class Paper(Holding, T2SPO):
    pass
