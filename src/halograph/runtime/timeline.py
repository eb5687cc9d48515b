"""Where this worker's time goes: running totals, and the spans of a trace.

A span has a kind, and belongs to the phase that it ends in. The kinds are

    pass       a model's forward pass, or a backward pass, with all that it holds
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

_totals: Totals = defaultdict(lambda: np.zeros(2))
_unread: deque[Span] = deque()  # A card may not have reached their ends yet.
_recordings: list[list[Span]] = []
_in_forward = _in_span = False
_last_arrivals: dict[type, Mark] = {}  # By the kind of clock.


def mark(device: torch.device) -> Mark:
    return Mark(clock.now(device), time.process_time())


def record(kind: str, start: Mark, stop: Mark) -> None:
    span = Span(_phase(), kind, start, stop)
    _unread.append(span)
    for recording in _recordings:
        recording.append(span)
    while _unread and clock.has_passed(_unread[0].stop.moment):
        _read_one(clock.seconds_past)


@contextmanager
def span(kind: str, device: torch.device) -> Iterator[None]:
    """One within another counts as part of that."""
    global _in_span
    if _in_span:
        yield
        return
    _in_span, start = True, mark(device)
    try:
        yield
    finally:
        _in_span = False
    record(kind, start, mark(device))


@contextmanager
def forward_pass(device: torch.device) -> Iterator[None]:
    """One that a backward pass runs again counts as part of that."""
    global _in_forward
    if _phase() != "between":
        yield
        return
    _in_forward, start = True, mark(device)
    try:
        yield
        record("pass", start, mark(device))
    finally:
        _in_forward = False


@contextmanager
def recording() -> Iterator[list[Span]]:
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def totals() -> Totals:
    """A copy of the totals so far. It waits for the card."""
    while _unread:
        _read_one(clock.seconds)
    return defaultdict(lambda: np.zeros(2), {key: sums.copy() for key, sums in _totals.items()})


def since(before: Totals) -> Totals:
    after = totals()
    for key, sums in before.items():
        after[key] -= sums
    return after


def _phase() -> str:
    if torch._C._current_graph_task_id() >= 0:
        return "backward"
    return "forward" if _in_forward else "between"


def _read_one(seconds: Callable[[clock.Moment, clock.Moment], float]) -> None:
    phase, kind, start, stop = _unread.popleft()
    if kind == "transfer":
        last = _last_arrivals.get(type(stop.moment), start)
        start = last if seconds(start.moment, last.moment) > 0 else start
        if seconds(start.moment, stop.moment) < 0:
            return
        _last_arrivals[type(stop.moment)] = stop
    _totals[phase, kind] += (seconds(start.moment, stop.moment), stop.cpu - start.cpu)
