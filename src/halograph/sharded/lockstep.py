"""Steps in which only Halograph's own code runs.

A user's code may change a tensor on one worker alone, so workers vote before they reuse a result,
and compare their copies of the model. The built-in tasks treat all workers alike. They need no
such vote, and compare their copies once an epoch.
"""

from collections.abc import Iterator
from contextlib import contextmanager

_is_assumed = False  # For all threads: a GPU's backward pass runs on one of its own.


def is_assumed() -> bool:
    return _is_assumed


@contextmanager
def assumed() -> Iterator[None]:
    """Collective."""
    global _is_assumed
    outer, _is_assumed = _is_assumed, True
    try:
        yield
    finally:
        _is_assumed = outer
