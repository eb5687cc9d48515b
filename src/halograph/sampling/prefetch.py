"""Making the next items in the background, while the caller works on the last."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
Item = TypeVar("Item")


def prefetched(make: Callable[[T], Item], inputs: Iterable[T], threads: int) -> Iterator[Item]:
    """`map(make, inputs)`, with `threads` of them under way."""
    pool, waiting = ThreadPoolExecutor(threads, "halograph-loader"), iter(inputs)
    try:
        ahead: deque[Future[Item]] = deque(pool.submit(make, x) for x in islice(waiting, threads))
        while ahead:
            ahead[0].result()
            ahead.extend(pool.submit(make, x) for x in islice(waiting, 1))
            yield ahead.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
