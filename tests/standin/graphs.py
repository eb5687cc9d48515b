"""CUDA graphs: work is recorded, with its addresses and Python numbers, and runs at each replay.

A capture's tensors come from a pool, which the graph keeps. It keeps no other memory, so replaying
it after such a tensor was freed is a fault.
"""

import ctypes
import itertools
import threading
import warnings
import weakref
from contextlib import contextmanager

import torch

from standin import memory, pinned, streams
from standin.streams import StreamFault, machine

_numbers, _pools = itertools.count(1), weakref.WeakValueDictionary()


class Address:
    """What a graph knows of a tensor."""

    def __init__(self, tensor, by):
        owner = pinned.region_of(tensor) if tensor.is_cpu else memory.allocation_of(tensor)
        self._by, self._owner = by, owner and weakref.ref(owner)
        self._kept = tensor if owner is None else getattr(owner, "pool", None) and owner.numbers
        self._start, self._span = tensor.data_ptr(), memory.span_of(tensor)
        self._dtype, self._layout = tensor.dtype, (tensor.shape, tensor.stride())

    def on_host(self):
        if self._kept is None and self._owner() is None:
            raise StreamFault(f"{self._by} in a CUDA graph uses memory that has been freed.")
        first, stop = self._span
        if first == stop:
            return torch.empty(self._layout[0], dtype=self._dtype)
        whole = (ctypes.c_char * (stop - first)).from_address(self._start)
        return torch.frombuffer(whole, dtype=self._dtype).as_strided(*self._layout)

    def use(self, stream, writes):
        if self._kept is None and isinstance(owner := self._owner(), memory.Allocation):
            owner.uses.add(stream, *self._span, writes, self._by)


class Capture:
    def __init__(self, stream, pool, mode):
        self.origin, self.streams, self.pool, self.mode = stream, {stream}, pool, mode
        self.number, self.thread = next(_numbers), threading.current_thread()
        self.work = []  # Functions, each of the stream that replays.
        self.is_invalid = False

    def fail(self, message):
        self.is_invalid = True
        raise RuntimeError(f"CUDA error: {message}")


class CUDAGraph:
    def __init__(self):
        self._capture = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        stream = streams.current_stream()
        if stream.is_default:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        assert machine.capture is None, "One capture at a time."
        assert self._capture is None, "This CUDAGraph already owns a captured graph."
        self._handle = pool or graph_pool_handle()
        assert self._handle not in _pools or _pools[self._handle].graphs, "The pool is being freed."
        shared = _pools.setdefault(self._handle, memory.Pool())
        shared.graphs.add(self)
        self._capture = machine.capture = Capture(stream, shared, capture_error_mode)
        stream.capture = self._capture

    def capture_end(self):
        capture = self._capture
        if streams.current_stream() is not capture.origin:
            raise RuntimeError("Capture must end on the same stream it began on.")
        if capture.mode != "relaxed" and threading.current_thread() is not capture.thread:
            raise RuntimeError("CUDA error: attempt to terminate a capture from another thread")
        machine.capture = None
        for stream in capture.streams:
            stream.capture = None
        if capture.is_invalid:
            capture.fail("operation failed due to a previous error during capture")
        joined = capture.origin.point.ticks
        if any(joined.get(each, 0) < each.point.ticks.get(each, 0) for each in capture.streams):
            capture.fail("capturing stream has unjoined work")
        if not capture.work:
            warnings.warn("The CUDA Graph is empty.", stacklevel=2)

    def replay(self):
        capture = self._capture
        if capture is None or capture.is_invalid or machine.capture is not None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        stream = streams.queue_work(capture.origin.device.index)
        machine.counts["replays"] += 1
        # A later capture may have been given the memory that this one had freed.
        for allocation in list(capture.pool.allocations):
            if allocation.capture_number > capture.number:
                allocation.numbers.fill_(memory.UNSET)
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
            for work in capture.work:
                work(stream)

    def reset(self):
        self._capture.pool.graphs.discard(self)
        self._capture = None

    def pool(self):
        return self._handle

    def __del__(self):
        capture = machine.capture
        if self._capture and capture and capture.thread is threading.current_thread():
            capture.is_invalid = True  # Destroying a graph is not permitted then.


def check_leaves(outputs):
    """Autograd adds up a leaf's gradient on the stream of the oldest live pass that used it."""
    capture, seen = streams.current_stream().capture, set()
    nodes = [output.grad_fn for output in outputs if isinstance(output, torch.Tensor)]
    for node in nodes:
        if node is None or node in seen:
            continue
        seen.add(node)
        nodes += [following for following, _ in node.next_functions]
        if isinstance(node, torch._C._functions.AccumulateGrad) and not node.variable.is_cpu:
            is_captured = node.metadata.setdefault("is_captured", capture is not None)
            if capture and not is_captured:
                capture.fail("an earlier pass is alive, and keeps a leaf on another stream")


def graph_pool_handle():
    return 0, next(_numbers)


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    torch.cuda.synchronize()
    with streams.on_stream(stream or streams.Stream()):
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()
