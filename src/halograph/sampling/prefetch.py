"""Making the next items in the background, while the caller works on the last."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from halograph.cluster import devices, group

T = TypeVar("T")
Item = TypeVar("Item")

_thread = threading.local()


def is_abandoned() -> bool:
    """Whether nobody waits any longer for the item that this thread is making."""
    return hasattr(_thread, "ended") and _thread.ended.is_set()


def prefetched(make: Callable[[T], Item], inputs: Iterable[T], threads: int) -> Iterator[Item]:
    """`map(make, inputs)`, with `threads` of them under way."""
    ended, waiting = threading.Event(), iter(inputs)
    device = group.device()

    def start_thread() -> None:
        _thread.ended = ended
        devices.make_current(device)

    pool = ThreadPoolExecutor(threads, "halograph-loader", start_thread)
    try:
        ahead: deque[Future[Item]] = deque(pool.submit(make, x) for x in islice(waiting, threads))
        while ahead:
            ahead[0].result()
            ahead.extend(pool.submit(make, x) for x in islice(waiting, 1))
            yield ahead.popleft().result()
    finally:
        ended.set()
        pool.shutdown(wait=False, cancel_futures=True)
