"""Signs of life, by which a worker that holds up the job is found and named.

A thread in each worker gives a beat every second. Silence is counted in the observer's own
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


class Beat(NamedTuple):
    time: float
    wait: int | None  # Which collective it is in.
    is_done: bool = False


class _Queued(NamedTuple):
    wait: int
    has_begun: Callable[[], bool]
    has_ended: Callable[[], bool]


class Heartbeat:
    """Knows which collective, if any, this worker is waiting in."""

    def __init__(self) -> None:
        self._waits, self._is_waiting = 0, False  # It counts the collectives that have begun.
        self._queued, self._lock = deque[_Queued](), threading.Lock()

    def now(self) -> Beat:
        with self._lock:
            while self._queued and self._queued[0].has_ended():
                self._queued.popleft()
            if self._queued and self._queued[0].has_begun():
                return Beat(time.monotonic(), self._queued[0].wait)
        return Beat(time.monotonic(), self._waits if self._is_waiting else None)

    def queued(self, has_begun: Callable[[], bool], has_ended: Callable[[], bool]) -> None:
        """The last wait was only queued: the host has gone on, and its GPU will wait."""
        self._queued.append(_Queued(self._waits, has_begun, has_ended))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For the other workers."""
        self._waits, self._is_waiting = self._waits + 1, True
        try:
            yield
        finally:
            self._is_waiting = False


class Observer:
    """Looks at all workers' last beats, every `SECONDS`."""

    def __init__(self, workers: int, timeout: float | None) -> None:
        self.most_silent, self._most_waiting = timeout or SILENT_SECONDS, timeout or WAITING_SECONDS
        self._last: Sequence[Beat | None] = [None] * workers
        self.silent, self._waited = [0.0] * workers, [0.0] * workers

    def look(self, beats: Sequence[Beat | None]) -> str | None:
        """What is wrong, if anything. A worker that is still starting has no beat."""
        for rank, (last, beat) in enumerate(zip(self._last, beats, strict=True)):
            is_silent = beat == last and not (beat and beat.is_done)
            waits_on = last and beat and beat.wait is not None and beat.wait == last.wait
            self.silent[rank] = self.silent[rank] + SECONDS if is_silent else 0
            self._waited[rank] = self._waited[rank] + SECONDS if waits_on else 0
        self._last = list(beats)
        if (longest := max(self.silent)) >= self.most_silent:
            return (
                f"Worker {self.silent.index(longest)} has given no sign of life for {longest:g} s: "
                f"it is dead, frozen or cut off. {_ADVICE}"
            )
        if (waited := max(self._waited)) < self._most_waiting or longest > 2 * SECONDS:
            return None
        late = [rank for rank, beat in enumerate(beats) if beat is None or beat.wait is None]
        if late:
            return f"Worker {late[0]} has kept the others waiting for {waited:g} s. {_ADVICE}"
        return (
            f"All workers have waited for {waited:g} s, worker "
            f"{self._waited.index(waited)} the longest. Either their collective calls "
            f"differ, or a link between them is down. {_ADVICE}"
        )
