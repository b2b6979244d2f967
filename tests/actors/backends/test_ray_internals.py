import pytest
import ray._private.ray_constants

from actors.backends.ray import cluster, internals
from t2spo_ray.errors import T2spoError


def test_a_private_part_that_ray_has_moved_is_named(monkeypatch):
    monkeypatch.delattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER")
    with (
        pytest.raises(T2spoError, match=r"has no ray\._private\.ray_constants\.ENABLE_RAY_CLUSTER"),
        internals.loopback_only(),
    ):
        pass


def test_ray_is_left_as_it_was(monkeypatch):
    monkeypatch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", True)
    with internals.loopback_only():
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
    assert ray._private.ray_constants.ENABLE_RAY_CLUSTER


def test_a_dashboards_address_is_told_from_a_clusters(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:8265")
    with pytest.raises(T2spoError, match="ray job submit"), cluster.connect():
        pass
