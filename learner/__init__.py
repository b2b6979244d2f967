"""Turns episodes into weights. Plain torch, with no Ray."""

import t2spo_ray.compat  # noqa: F401
