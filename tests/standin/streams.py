"""Streams and events, as vector clocks.

Work runs at once, but counts as unfinished until something waits for it. A `Point` holds, for each
stream, the last piece of its work that is sure to be over by then. Using memory is a fault if
another stream's use of it is not sure to be over, and either of the two writes.
"""

import os
import threading
import time
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from standin import NAME


class StreamFault(AssertionError):
    """A card would have gone on, and now and then given a wrong result."""


@dataclass
class Point:
    ticks: dict = field(default_factory=dict)
    collectives: frozenset = frozenset()  # The futures of those that other workers must join.

    def joined(self, other):
        ticks = {
            stream: max(tick, self.ticks.get(stream, 0)) for stream, tick in other.ticks.items()
        }
        return Point(self.ticks | ticks, self.collectives | other.collectives)

    def reached(self):
        """Blocks, as the host does on a card whose queue waits for another worker."""
        for collective in self.collectives:
            collective.result()
        return Point(self.ticks)


class Machine:
    """What the threads of a process share."""

    def __init__(self):
        self.lock = threading.RLock()
        # launches, kernels, replays, read_backs, waits, bytes_up, bytes_down, pageable_copies, and
        # the kernels' pinned_bytes_read and pinned_bytes_written.
        self.counts = Counter()
        self.card_bytes = int(os.environ.get("STANDIN_CARD_BYTES", 2**32))
        self.pins = "all"  # What cudaHostRegister takes: "all", "writable" or "none".
        self.registered = {}  # Sizes, by address.
        self.copies = []  # To pinned memory, on their way: the stream, its tick, where and what.
        self.capture = None
        self.contexts = set()  # The cards that this process has touched.
        self.known = Point()  # What the host has waited for.
        self.streams, self.default_streams = [], {}
        self.faults = []  # Found while memory was freed, where nothing can be raised.
        self.sync_debug_mode = "default"
        self.seconds_ahead = 0.0  # Of the cards' clock, over the host's.

    def refuse_in_capture(self, call):
        capture = self.capture
        if capture is None or capture.mode == "relaxed":
            return
        if capture.mode == "global" or capture.thread is threading.current_thread():
            capture.fail(f"operation not permitted when stream is capturing: {call}")


class Thread(threading.local):
    """As in CUDA, a new thread starts on card 0 and its default stream."""

    def __init__(self):
        self.card, self.streams, self.last_error = 0, {}, 0


machine, thread = Machine(), Thread()


def card_of(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return thread.card if index is None else index


class Stream:
    def __init__(self, device=None, priority=0):
        self.device, self.point = torch.device(NAME, card_of(device)), Point()
        self.capture = None
        machine.contexts.add(self.device.index)
        machine.streams.append(self)

    @property
    def is_default(self):
        return self in machine.default_streams.values()

    def __repr__(self):
        return "the default stream" if self.is_default else f"stream {machine.streams.index(self)}"

    def advance(self):
        """Queue one piece of work, behind all that the host has waited for."""
        with machine.lock:
            own = Point({self: self.point.ticks.get(self, 0) + 1})
            self.point = self.point.joined(machine.known).joined(own)

    def wait_for(self, point):
        with machine.lock:
            self.point = self.point.joined(point)

    def wait_event(self, event):
        self._follow(event)

    def wait_stream(self, stream):
        self._follow(stream)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        if self.capture:
            self.capture.fail("operation not permitted when stream is capturing: synchronize")
        host_waits_for(self.point, "Stream.synchronize")

    def _follow(self, other):
        """A stream joins a capture by waiting for a part of it."""
        if self.capture and other.capture is not self.capture:
            self.capture.fail("dependency created on uncaptured work in another stream")
        if other.capture and (self.is_default or other.capture is not machine.capture):
            other.capture.fail("uncaptured work would depend on a capture")
        if other.capture:
            self.capture = other.capture
            self.capture.streams.add(self)
        self.wait_for(other.point)


class Event:
    def __init__(self, enable_timing=False):
        self.point, self._is_timed, self.capture = Point(), enable_timing, None

    def record(self, stream=None):
        stream = stream or current_stream()
        self.point, self.capture = stream.point, stream.capture
        self._seconds = time.perf_counter() + machine.seconds_ahead

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        """It orders nothing, so that a thread which polls can hide no fault."""
        machine.contexts.add(thread.card)
        self._require_uncaptured()
        machine.refuse_in_capture("Event.query")
        land_copies(before=self.point)
        return all(collective.done() for collective in self.point.collectives)

    def synchronize(self):
        self._require_uncaptured()
        host_waits_for(self.point, "Event.synchronize")

    def elapsed_time(self, end_event):
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self.query() and end_event.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end_event._seconds - self._seconds)

    def _require_uncaptured(self):
        if self.capture:
            self.capture.fail("operation not permitted on an event last recorded in a capture")


def current_stream(device=None):
    card = card_of(device)
    with machine.lock:
        if card not in machine.default_streams:
            machine.default_streams[card] = Stream(card)
    return thread.streams.get(card, machine.default_streams[card])


def set_device(device):
    thread.card = card_of(device)
    machine.contexts.add(thread.card)


@contextmanager
def on_stream(stream):
    """As `torch.cuda.stream`, which on leaving sets the thread's earlier card again."""
    card, earlier_card = stream.device.index, thread.card
    earlier, thread.streams[card] = current_stream(card), stream
    set_device(card)
    try:
        yield
    finally:
        thread.streams[card] = earlier
        set_device(earlier_card)


def queue_work(card):
    raise_faults()
    stream = current_stream(card)
    stream.wait_for(stream.point.reached())
    stream.point.collectives = frozenset()
    stream.advance()
    if not stream.capture:
        machine.counts["launches"] += 1
    return stream


def host_waits_for(point, cause):
    machine.counts["waits"] += 1
    message = f"called a synchronizing CUDA operation: {cause}"
    if machine.sync_debug_mode == "error":
        raise RuntimeError(message)
    if machine.sync_debug_mode == "warn":
        warnings.warn(message, stacklevel=2)
    machine.refuse_in_capture(cause)
    reached = point.reached()
    with machine.lock:
        machine.known = machine.known.joined(reached)
    land_copies(before=reached)


def land_copies(before=None, into=None):
    """Those that are over `before` a point, or that work on the host tensor `into` follows."""
    with machine.lock:
        copies, machine.copies = machine.copies, []
        for copy in copies:
            stream, tick, target, numbers = copy
            if tick <= before.ticks.get(stream, 0) if before else _may_overlap(target, into):
                target.data.copy_(numbers)
            else:
                machine.copies.append(copy)


def _may_overlap(*tensors):
    storages = [tensor.untyped_storage() for tensor in tensors]
    starts = [storage.data_ptr() for storage in storages]
    return max(starts) < min(storage.data_ptr() + storage.nbytes() for storage in storages)


def raise_faults():
    if machine.faults:
        raise StreamFault(machine.faults.pop())


class Uses:
    """The last use of each range of one allocation's bytes, by each stream."""

    def __init__(self, home):
        self._home = home  # The allocator hands freed memory straight to this stream's next work.
        self.recorded = {home}
        self._last = {}

    def add(self, stream, first, stop, writes, by):
        with machine.lock:
            for other, uses in self._last.items():
                if other is stream:
                    continue
                for (start, end, wrote), (tick, earlier) in uses.items():
                    overlaps = max(first, start) < min(stop, end)
                    if overlaps and (writes or wrote) and stream.point.ticks.get(other, 0) < tick:
                        raise StreamFault(
                            f"{by} uses a buffer on {stream}, which has not waited for {earlier} "
                            f"on {other}."
                        )
            uses = self._last.setdefault(stream, {})
            uses[first, stop, writes] = stream.point.ticks[stream], by

    def free(self):
        over = self._home.point.joined(machine.known).ticks
        for stream in self._last.keys() - self.recorded:
            tick, by = max(self._last[stream].values())
            if over.get(stream, 0) < tick:
                machine.faults.append(
                    f"A buffer of {self._home} was freed while {by} may still use it on {stream}."
                )
