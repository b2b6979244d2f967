"""The science, in NumPy: advantages, step credit and the estimator. `registry` lists the algorithms."""
