"""Where this worker's time goes: running totals, and the spans of a trace.

A span has a kind, and belongs to the phase that it ends in. The kinds are

    pass       a model's forward pass, or a backward pass, with all that it holds
    loss       from a forward pass to the sum over the workers that follows it
    sparse     local work on edges
    messages   making messages and handing them over
    transfer   messages under way, in the background. The totals count overlapping ones once
    arrival    waiting for a transfer
    wait       waiting in any other collective
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from halograph.runtime import clock


class Mark(NamedTuple):
    moment: clock.Moment
    cpu: float


class Span(NamedTuple):
    phase: str  # "forward", "backward", or "between" for the loss and all else.
    kind: str
    start: Mark
    stop: Mark


# For each phase and kind: the device's seconds, and the process's CPU seconds.
Totals = defaultdict[tuple[str, str], np.ndarray]


def mark(device: torch.device) -> Mark:
    return Mark(clock.now(device), time.process_time())


class Timeline:
    def __init__(self) -> None:
        self._totals: Totals = defaultdict(lambda: np.zeros(2))
        self._unread: deque[Span] = deque()  # A GPU may not have reached their ends yet.
        self._recordings: list[list[Span]] = []
        self._in_forward = self._in_span = self._is_paused = False
        self._last_arrivals: dict[type, Mark] = {}  # By the kind of clock.
        # A forward pass's end and device, until the next span.
        self._loss_start: tuple[Mark, torch.device] | None = None

    def record(self, kind: str, start: Mark, stop: Mark) -> None:
        if self._is_paused:
            return
        span = Span(self._phase(), kind, start, stop)
        self._loss_start = None
        self._unread.append(span)
        for recording in self._recordings:
            recording.append(span)
        while self._unread and clock.has_passed(self._unread[0].stop.moment):
            self._read_one(clock.seconds_past)

    @contextmanager
    def span(self, kind: str, device: torch.device) -> Iterator[None]:
        """One within another counts as part of that."""
        if self._in_span:
            yield
            return
        self._in_span, start = True, mark(device)
        try:
            yield
        finally:
            self._in_span = False
        self.record(kind, start, mark(device))

    @contextmanager
    def forward_pass(self, device: torch.device) -> Iterator[None]:
        """One that a backward pass runs again counts as part of that."""
        if self._phase() != "between":
            yield
            return
        self._in_forward, self._loss_start, start = True, None, mark(device)
        try:
            yield
            self.record("pass", start, stop := mark(device))
            self._loss_start = stop, device
        finally:
            self._in_forward = False

    def end_loss(self) -> None:
        if self._loss_start is not None:
            start, device = self._loss_start
            self.record("loss", start, mark(device))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a capture, in which nothing runs and no event may be asked about."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused, self._loss_start = False, None

    @property
    def is_recording(self) -> bool:
        return bool(self._recordings)

    @contextmanager
    def recording(self) -> Iterator[list[Span]]:
        self._recordings.append([])
        try:
            yield self._recordings[-1]
        finally:
            self._recordings.pop()

    def totals(self) -> Totals:
        """A copy of the totals so far. It waits for the GPU."""
        while self._unread:
            self._read_one(clock.seconds)
        copies = {key: sums.copy() for key, sums in self._totals.items()}
        return defaultdict(self._totals.default_factory, copies)

    def since(self, before: Totals) -> Totals:
        after = self.totals()
        for key, sums in before.items():
            after[key] -= sums
        return after

    def _phase(self) -> str:
        if torch._C._current_graph_task_id() >= 0:
            return "backward"
        return "forward" if self._in_forward else "between"

    def _read_one(self, seconds: Callable[[clock.Moment, clock.Moment], float]) -> None:
        phase, kind, start, stop = self._unread.popleft()
        if kind == "transfer":
            last = self._last_arrivals.get(type(stop.moment), start)
            start = last if seconds(start.moment, last.moment) > 0 else start
            if seconds(start.moment, stop.moment) < 0:
                return
            self._last_arrivals[type(stop.moment)] = stop
        self._totals[phase, kind] += (seconds(start.moment, stop.moment), stop.cpu - start.cpu)
