"""Keeps programs working that use the module paths and names of an earlier release. Our own code uses none of them.

`aliases` is the table, `importer` applies it, and `shims` has the few things that need more than a new name.
"""

from t2spo_ray.compat.importer import install

install()
