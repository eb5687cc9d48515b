"""NCCL's collectives. Queueing one returns at once, and a thread has gloo carry it."""

import os
import threading
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from types import SimpleNamespace

import torch.distributed as dist  # noqa: TID251

from standin import cuda, memory
from standin.streams import Point, Stream, current_stream, machine, thread

_real = SimpleNamespace(**vars(dist))
_groups = []


class Group:
    def __init__(self, timeout):
        self.gloo, self._stream = _real.new_group(backend="gloo", timeout=timeout), Stream()
        places = [None] * dist.get_world_size()
        own = os.environ.get("NCCL_HOSTID"), cuda.get_device_properties().uuid
        _real.all_gather_object(places, own, group=self.gloo)
        if len(set(places)) < len(places):
            raise dist.DistBackendError("NCCL error: Duplicate GPU detected")
        self._jobs, self.is_connected = SimpleQueue(), False
        threading.Thread(target=self._carry, daemon=True).start()

    def queue(self, carry, reads, writes):
        """On NCCL's own stream, behind the current one. Its `wait` holds up a stream alone."""
        if any(t.device.index != thread.card or not t.is_contiguous() for t in reads + writes):
            raise ValueError("NCCL takes contiguous tensors on this worker's card.")
        machine.refuse_in_capture("the stand-in's NCCL")
        self._stream.wait_stream(current_stream())
        self._stream.advance()
        machine.counts["launches"] += 1
        for tensors, is_written in ((reads, False), (writes, True)):
            for tensor in tensors:
                memory.use(tensor, self._stream, is_written, "NCCL")
        self._jobs.put((carry, done := Future()))
        end = Point(self._stream.point.ticks, frozenset([done]))
        return _Work(end, reads + writes)

    def _carry(self):
        while True:
            carry, done = self._jobs.get()
            try:
                result = carry()
                del carry  # It holds the tensors.
                done.set_result(result)
            except RuntimeError as error:
                done.set_exception(dist.DistBackendError(f"NCCL error: remote process: {error}"))


class _Work:
    def __init__(self, end, tensors):
        self.end, self._tensors = end, tensors  # torch keeps them alive until the wait.

    def wait(self):
        current_stream().wait_for(self.end)
        self._tensors = None


def install():
    dist.is_nccl_available = lambda: True
    dist.new_group, dist.destroy_process_group = _new_group, _destroy_process_group
    dist.all_reduce = partial(_in_place, _real.all_reduce)
    dist.broadcast = partial(_in_place, _real.broadcast)
    dist.P2POp, dist.batch_isend_irecv = _operation, _batch_isend_irecv
    dist.distributed_c10d._abort_process_group = _abort_process_group


def _new_group(backend=None, timeout=None):
    if backend != "nccl":
        return _real.new_group(backend=backend, timeout=timeout)
    _groups.append(Group(timeout))
    return _groups[-1]


def _destroy_process_group():
    """It is collective for NCCL: it returns once every worker has called it, or is gone."""
    while _groups:
        group = _groups.pop()
        meeting = group.queue(partial(_real.barrier, group=group.gloo), [], [])
        for collective in meeting.end.collectives:
            collective.exception()
    _real.destroy_process_group()


def _abort_process_group(group):
    _groups.remove(group)


def _in_place(collective, tensor, group=None, **options):
    if not isinstance(group, Group):
        return collective(tensor, group=group, **options)
    carry = partial(collective, memory.on_host(tensor), group=group.gloo, **options)
    return group.queue(carry, [], [tensor]).wait()


def _operation(op, tensor, peer, group):
    if not isinstance(group, Group):
        return _real.P2POp(op, tensor, peer, group)
    return SimpleNamespace(op=op, tensor=tensor, peer=peer, group=group)


def _batch_isend_irecv(operations):
    group = operations[0].group
    if not isinstance(group, Group):
        return _real.batch_isend_irecv(operations)
    twins = [_real.P2POp(o.op, memory.on_host(o.tensor), o.peer, group.gloo) for o in operations]

    def carry():
        for work in _real.batch_isend_irecv(twins):
            work.wait()

    reads, writes = (
        [o.tensor for o in operations if o.op is op] for op in (dist.isend, dist.irecv)
    )
    work = group.queue(carry, reads, writes)
    if not group.is_connected:  # The first message holds up the host, until its peer comes.
        work.end.reached()
        group.is_connected = True
    return [work]
