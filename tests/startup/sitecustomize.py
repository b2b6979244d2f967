"""Python runs this first in the processes that the tests start. It saves a quarter of the time that imports take."""

import gc

gc.set_threshold(100_000, 50, 100)
