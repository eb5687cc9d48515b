"""This process's place among the workers, and the collectives between them.

Outside `launch`, a process is the only worker and each collective does nothing.
"""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Backends count a message's bytes in 32 bits.
MESSAGE_BYTES = 2**30


@dataclass(frozen=True)
class Membership:
    rank: int = 0
    num_workers: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    seed: int = 0


_membership = Membership()
_waited = 0.0


@contextmanager
def joined(membership: Membership) -> Iterator[None]:
    """Be this worker for the length of the block. The process group must be up already."""
    global _membership
    outer, _membership = _membership, membership
    try:
        yield
    finally:
        _membership = outer


def rank() -> int:
    """This worker's number, from 0."""
    return _membership.rank


def num_workers() -> int:
    """The number of workers on all machines."""
    return _membership.num_workers


def device() -> torch.device:
    """This worker's device."""
    return _membership.device


def seed() -> int:
    """The seed given to `launch`."""
    return _membership.seed


def waited() -> float:
    """The seconds that this process has spent waiting for other workers so far."""
    return _waited


@contextmanager
def _waiting() -> Iterator[None]:
    global _waited
    start = time.perf_counter()
    yield
    _waited += time.perf_counter() - start


def all_reduce(tensor: Tensor) -> Tensor:
    """Sum a contiguous tensor over the workers, in place."""
    if num_workers() > 1:
        with _waiting():
            for piece in _pieces(tensor):
                dist.all_reduce(piece)
    return tensor


def anywhere(condition: bool) -> bool:
    """Whether `condition` holds on any worker."""
    return bool(all_reduce(torch.tensor([int(condition)])))


def broadcast(tensor: Tensor) -> Tensor:
    """Overwrite a contiguous tensor with worker 0's."""
    if num_workers() > 1:
        for piece in _pieces(_as_bytes(tensor)):
            dist.broadcast(piece, src=0)
    return tensor


def all_gather_json(value: Any) -> list[Any]:
    """Every worker's small value, by rank. It travels as JSON, never as a pickle."""
    text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    sizes = torch.zeros(num_workers(), dtype=torch.int64)
    sizes[rank()] = len(text)
    counts = all_reduce(sizes).tolist()
    texts = torch.empty(sum(counts), dtype=torch.uint8)
    Transfer(text.repeat(num_workers()), [len(text)] * num_workers(), texts, counts).wait()
    return [json.loads(part.numpy().tobytes()) for part in texts.split(counts)]


class Transfer:
    """An all-to-all of rows, under way in the background from construction until `wait`.

    `send` holds `send_counts[w]` rows for each worker w in turn, and `receive` likewise.
    """

    def __init__(
        self,
        send: Tensor,
        send_counts: Sequence[int],
        receive: Tensor,
        receive_counts: Sequence[int],
    ) -> None:
        self._receive = receive
        outgoing = _by_worker(send.contiguous(), send_counts)
        incoming = _by_worker(receive, receive_counts)
        incoming[rank()].copy_(outgoing[rank()])
        # Both ends of a pair know its size, so they cut it alike without asking anyone else.
        operations = [
            dist.P2POp(operation, piece, peer)
            for operation, messages in ((dist.irecv, incoming), (dist.isend, outgoing))
            for peer, message in enumerate(messages)
            if peer != rank()
            for piece in _pieces(message)
        ]
        self._operations = operations  # Keeps the buffers alive.
        self._pending = dist.batch_isend_irecv(operations) if operations else []

    def wait(self) -> Tensor:
        """The received rows."""
        with _waiting():
            for work in self._pending:
                work.wait()
        self._operations, self._pending = [], []
        return self._receive


def _as_bytes(tensor: Tensor) -> Tensor:
    """Backends refuse some dtypes, but all take bytes."""
    if tensor.numel() == 0:
        return tensor.new_empty(0, dtype=torch.uint8)
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _by_worker(rows: Tensor, counts: Sequence[int]) -> list[Tensor]:
    stops = accumulate(counts)
    return [_as_bytes(rows[stop - n : stop]) for n, stop in zip(counts, stops, strict=True)]


def _pieces(tensor: Tensor) -> Sequence[Tensor]:
    if tensor.numel() == 0:
        return []
    return tensor.view(-1).split(max(1, MESSAGE_BYTES // tensor.element_size()))
