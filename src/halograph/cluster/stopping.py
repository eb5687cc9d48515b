"""SIGTERM as a request to stop at the next safe point."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from halograph.errors import HalographError

_requested = False


class Stopped(HalographError):
    """The request has been met."""


def requested() -> bool:
    return _requested


@contextmanager
def deferred() -> Iterator[None]:
    """Within it, the signal only makes `requested` true. `launch` passes it on to its children."""
    global _requested
    is_nested = signal.getsignal(signal.SIGTERM) is _request
    try:
        with handling(_request):
            yield
    finally:
        _requested = _requested and is_nested


@contextmanager
def handling(handler: Callable[..., object]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # As under Ray.
        yield
        return
    previous = signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _request(*_: object) -> None:
    global _requested
    _requested = True
