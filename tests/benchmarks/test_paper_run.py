import pytest

from benchmarks.paper_run import projection
from t2spo_ray.config.loading import load_config


def test_the_projection_counts_every_phase():
    phases = {"time/rollout": 40, "time/read": 20, "time/credit": 2, "time/update": 50, "time/broadcast": 2}
    lines = [{}, {"time/rollout": 999}, phases, phases | {"time/eval": 25, "time/checkpoint": 25, "time/round": 164}]
    assert projection(lines, load_config("alfworld-1.5b"))["hours"] == pytest.approx(150 * (114 + 5 + 1) / 3600)
