"""Less work for Python's garbage collector, in the tests and in the processes that they start."""

import gc


def rarely():
    """By default it takes a sixth of the time of importing torch and PyG."""
    gc.set_threshold(50_000)
