"""This process's place among the workers, and the collectives between them.

Outside `launch`, a process is the only worker and each collective does nothing.
"""

import json
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.cluster import cards, pulse
from halograph.cluster.rings import Rings
from halograph.runtime import clock, timeline

T = TypeVar("T")

# Backends count a message's bytes in 32 bits.
MESSAGE_BYTES = 2**30


class SharedFailure(HalographError):
    """All workers raise it at the same point, so they can still make collective calls."""


@dataclass(frozen=True)
class Membership:
    rank: int = 0
    num_workers: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    seed: int = 0
    memory: int | None = None  # The budget, in bytes.
    host_group: Any = None  # gloo, for tensors in host memory.
    card_group: Any = None  # NCCL. Without it, a card's tensors travel through host memory.
    rings: Rings | None = None  # To this machine's workers, for a `Transfer` in host memory.


_membership = Membership()
bytes_sent: Counter[int] = Counter()  # By a `Transfer` to each worker, so far.


@contextmanager
def joined(member: Membership) -> Iterator[None]:
    """Be this worker for the length of the block. The process group must be up already."""
    global _membership
    outer, _membership = _membership, member
    try:
        yield
    finally:
        _membership = outer


def membership() -> Membership:
    return _membership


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


def all_reduce(tensor: Tensor) -> Tensor:
    """Sum a contiguous tensor over the workers, in place."""
    return _in_place(tensor, dist.all_reduce)


def host_numbers(numbers: Sequence[float]) -> Tensor:
    """In host memory whatever torch's default device, so that reading it waits for no card."""
    return torch.from_numpy(np.array(numbers))


def table(numbers: Sequence[float]) -> np.ndarray:
    """[numbers, workers]: every worker's few numbers."""
    columns = np.zeros((len(numbers), num_workers()))
    columns[:, rank()] = numbers
    return all_reduce(torch.from_numpy(columns)).numpy()


def anywhere(condition: bool) -> bool:
    """Whether `condition` holds on any worker."""
    return condition if num_workers() == 1 else bool(all_reduce(host_numbers([int(condition)])))


def broadcast(tensor: Tensor) -> Tensor:
    """Overwrite a contiguous tensor with worker 0's."""
    _in_place(_as_bytes(tensor), partial(dist.broadcast, src=0))
    return tensor


def _in_place(tensor: Tensor, collective: Callable[..., Any]) -> Tensor:
    if num_workers() > 1:
        carried = _staged(tensor).copy_(tensor) if _needs_staging(tensor) else tensor
        with _waiting("wait", carried):
            for piece in _pieces(carried):
                collective(piece, group=_group_for(carried))
        if carried is not tensor:
            tensor.copy_(carried, non_blocking=True)
    return tensor


def all_gather_json(value: Any) -> list[Any]:
    """Every worker's small value, by rank. It travels as JSON, never as a pickle."""
    text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    sizes = host_numbers([0] * num_workers())
    sizes[rank()] = len(text)
    counts = all_reduce(sizes).tolist()
    texts = text.new_empty(sum(counts))
    Transfer(text.repeat(num_workers()), [len(text)] * num_workers(), texts, counts).wait()
    return [json.loads(part.numpy().tobytes()) for part in texts.split(counts)]


def from_first_worker(value: Any) -> Any:
    """Collective: worker 0's small value."""
    return all_gather_json(value)[0]


def together(function: Callable[[], T]) -> T:
    """Collective: `function()`, which makes no collective call. All raise any worker's refusal."""
    message = None
    try:
        value = function()
    except HalographError as error:
        message = str(error)
    if anywhere(message is not None):
        raise SharedFailure(next(each for each in all_gather_json(message) if each is not None))
    return value


def on_first_worker(function: Callable[[], T]) -> T | None:
    """Collective: `function()` on worker 0, and None elsewhere. All workers raise its refusal."""
    return together(lambda: function() if rank() == 0 else None)


def read_on_first_worker(stream: Iterator[T], nothing: T) -> Iterator[T]:
    """Collective: worker 0 reads `stream`, and the others get `nothing` for each of its items."""
    while True:
        item = on_first_worker(lambda: next(stream, None))
        if not anywhere(item is not None):
            return
        yield nothing if item is None else item


def write_on_first_worker(stream: Iterator[T], write: Callable[[Iterator[T]], Any]) -> None:
    """Collective, as `stream` may be. It is run to its end even if worker 0 fails to write it."""

    def write_all() -> None:
        try:
            write(stream)
        except HalographError:
            deque(stream, 0)
            raise

    if rank() > 0:
        deque(stream, 0)
    on_first_worker(write_all)


def require_same(what: str, value: Any, advice: str = "Give all workers the same.") -> None:
    values = all_gather_json(value)
    for worker, other in enumerate(values):
        if other != values[0]:
            if isinstance(other, dict) and other.keys() == values[0].keys():
                name = next(name for name in other if other[name] != values[0][name])
                what += f" ({name}: {values[0][name]} and {other[name]})"
            raise HalographError(f"Workers 0 and {worker} have different {what}. {advice}")


def require_same_graph(fingerprint: str) -> None:
    advice = "Copy one store to every machine, or put it on a shared disk."
    require_same("graphs", fingerprint, advice)


class Transfer:
    """An all-to-all of rows, under way in the background from construction until `wait`.

    NCCL runs it on a stream of its own, for which `wait` makes the device wait, not the host.
    Rows in host memory go through a ring where there is one, and otherwise through gloo.
    `send` holds `send_counts[w]` rows for each worker w in turn, and `receive` likewise.
    """

    def __init__(
        self,
        send: Tensor,
        send_counts: Sequence[int],
        receive: Tensor,
        receive_counts: Sequence[int],
    ) -> None:
        self._receive = self._arriving = receive
        self._start = timeline.mark(device())
        self._ending: Future[timeline.Mark] | None = None
        if _needs_staging(send):
            send, self._arriving = _staged(send).copy_(send), _staged(receive)
        outgoing = _by_worker(send.contiguous(), send_counts)
        incoming = _by_worker(self._arriving, receive_counts)
        bytes_sent.update({peer: len(own) for peer, own in enumerate(outgoing) if peer != rank()})
        incoming[rank()].copy_(outgoing[rank()])
        self._pending: list[Callable[[], object]] = []  # Each waits for a part.
        sends, receives = dict(enumerate(outgoing)), dict(enumerate(incoming))
        del sends[rank()], receives[rank()]
        if send.is_cpu and (rings := _membership.rings):
            messages = [(ring, sends.pop(peer)) for peer, ring in rings.outgoing.items()]
            messages += [(ring, receives.pop(peer)) for peer, ring in rings.incoming.items()]
            self._pending.append(rings.start(messages).result)
        # Both ends of a pair know its size, so they cut it alike without asking anyone else.
        operations = [
            dist.P2POp(operation, piece, peer, _group_for(send))
            for operation, by_peer in ((dist.irecv, receives), (dist.isend, sends))
            for peer, message in by_peer.items()
            for piece in _pieces(message)
        ]
        self._operations = operations  # Keeps the buffers alive.
        with pulse.waiting():  # NCCL connects two workers at their first message, on the host.
            works = dist.batch_isend_irecv(operations) if operations else []
        self._pending += [work.wait for work in works]

    def watch(self) -> "Transfer":
        """Have a thread note when the rows are in, which may be long before `wait` is called."""
        if self._pending and device().type == "cpu":
            self._ending = _watcher().submit(self._finish)
        return self

    def wait(self) -> Tensor:
        """The received rows."""
        if self._pending:
            with _waiting("arrival", self._arriving):
                end = self._finish() if self._ending is None else self._ending.result()
            timeline.record("transfer", self._start, end)
        self._operations, self._pending = [], []
        if self._arriving is not self._receive:
            self._arriving = self._receive.copy_(self._arriving, non_blocking=True)
        return self._receive

    def _finish(self) -> timeline.Mark:
        for wait in self._pending:
            wait()
        return timeline.mark(device())


@contextmanager
def _waiting(kind: str, carried: Tensor) -> Iterator[None]:
    """For the other workers: on the host, or with NCCL on the card."""
    start = clock.now(carried.device)
    with timeline.span(kind, device()), pulse.waiting():
        yield
    if not carried.is_cpu:
        moments = (start, clock.now(carried.device))
        pulse.queued(*(partial(_has_passed, carried.device, moment) for moment in moments))


def _has_passed(card: torch.device, moment: clock.Moment) -> bool:
    """For the thread that gives the pulse, which must outlive a card that has failed."""
    try:
        cards.make_current(card)
        return clock.has_passed(moment)
    except RuntimeError:
        return True


@cache
def _watcher() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix="halograph-transfers")


def _group_for(tensor: Tensor) -> Any:
    return _membership.host_group if tensor.is_cpu else _membership.card_group


def _needs_staging(tensor: Tensor) -> bool:
    return not tensor.is_cpu and _membership.card_group is None and num_workers() > 1


def _staged(tensor: Tensor) -> Tensor:
    """Host memory for a card's tensor. torch pools it, and reuses none in mid-copy."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)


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
