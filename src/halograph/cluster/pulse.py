"""Signs of life, by which a worker that holds up the job is found and named.

A thread in each worker gives a pulse every second. Silence is counted in the observer's own
looks and not by the clock, so a job that is suspended as a whole goes on when it wakes.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

SECONDS = 1.0
SILENT_SECONDS = 300.0  # By default.
WAITING_SECONDS = 1800.0
_ADVICE = "If that is no fault, raise --timeout (timeout= in hg.launch)."

_waits = 0  # The collectives that this worker has begun.
_is_waiting = False


class Pulse(NamedTuple):
    beat: float
    wait: int | None  # Which collective it is in.
    is_done: bool = False


class _Queued(NamedTuple):
    wait: int
    has_begun: Callable[[], bool]
    has_ended: Callable[[], bool]


_queued: deque[_Queued] = deque()
_lock = threading.Lock()


def now() -> Pulse:
    with _lock:
        while _queued and _queued[0].has_ended():
            _queued.popleft()
        if _queued and _queued[0].has_begun():
            return Pulse(time.monotonic(), _queued[0].wait)
    return Pulse(time.monotonic(), _waits if _is_waiting else None)


def queued(has_begun: Callable[[], bool], has_ended: Callable[[], bool]) -> None:
    """The last wait was only queued: the host has gone on, and its card will do the waiting."""
    _queued.append(_Queued(_waits, has_begun, has_ended))


@contextmanager
def waiting() -> Iterator[None]:
    """For the other workers."""
    global _waits, _is_waiting
    _waits, _is_waiting = _waits + 1, True
    try:
        yield
    finally:
        _is_waiting = False


class Observer:
    """Looks at all workers' last pulses, every `SECONDS`."""

    def __init__(self, workers: int, timeout: float | None) -> None:
        self.most_silent, self._most_waiting = timeout or SILENT_SECONDS, timeout or WAITING_SECONDS
        self._last: Sequence[Pulse | None] = [None] * workers
        self.silent, self._waited = [0.0] * workers, [0.0] * workers

    def look(self, pulses: Sequence[Pulse | None]) -> str | None:
        """What is wrong, if anything. A worker that is still starting has no pulse."""
        for rank, (last, pulse) in enumerate(zip(self._last, pulses, strict=True)):
            is_silent = pulse == last and not (pulse and pulse.is_done)
            waits_on = last and pulse and pulse.wait is not None and pulse.wait == last.wait
            self.silent[rank] = self.silent[rank] + SECONDS if is_silent else 0
            self._waited[rank] = self._waited[rank] + SECONDS if waits_on else 0
        self._last = list(pulses)
        if (longest := max(self.silent)) >= self.most_silent:
            return (
                f"Worker {self.silent.index(longest)} has given no sign of life for {longest:g} s: "
                f"it is dead, frozen or cut off. {_ADVICE}"
            )
        if (waited := max(self._waited)) < self._most_waiting or longest > 2 * SECONDS:
            return None
        late = [rank for rank, pulse in enumerate(pulses) if pulse is None or pulse.wait is None]
        if late:
            return f"Worker {late[0]} has kept the others waiting for {waited:g} s. {_ADVICE}"
        return (
            f"All workers have waited for {waited:g} s, worker "
            f"{self._waited.index(waited)} the longest. Either their collective calls "
            f"differ, or a link between them is down. {_ADVICE}"
        )
