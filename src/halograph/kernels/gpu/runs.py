import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.gpu.launch import OPTIONS, addressable

_BLOCK = 512


def find_runs(ordered: Tensor, order: Tensor, limit: int) -> tuple[Tensor, Tensor, Tensor]:
    count, size = len(ordered), min(len(ordered), limit)
    keys, bounds, places = (order.new_empty(each) for each in (size, size + 1, count))
    changes = (ordered[1:] != ordered[:-1]).cumsum(0)
    arrays = addressable((ordered, order, changes, keys, bounds, places))
    _find[(triton.cdiv(count + 1, _BLOCK),)](*arrays, count, size, limit, _BLOCK, **OPTIONS)
    return keys, bounds, places


@triton.jit
def _count_real(ordered: tl.tensor, count: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Where the padding starts. A list that has none is not searched."""
    high = count.to(tl.int64)
    low = tl.where(tl.load(ordered + high - 1, mask=high > 0, other=0) == limit, 0, high)
    while low < high:
        middle = (low + high) // 2
        is_real = tl.load(ordered + middle) < limit
        low, high = tl.where(is_real, middle + 1, low), tl.where(is_real, high, middle)
    return low


@triton.jit(do_not_specialize=["count", "size", "limit"])
def _find(
    ordered: tl.tensor,
    order: tl.tensor,
    changes: tl.tensor,
    keys: tl.tensor,
    bounds: tl.tensor,
    places: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    limit: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """`changes[i]` is the run of `ordered[i + 1]`."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    stop = _count_real(ordered, count, limit)
    real, follows = at < stop, (at > 0) & (at < stop)
    key = tl.load(ordered + at, mask=real, other=0)
    run = tl.load(changes + at - 1, mask=follows, other=0)
    begins = real & (key != tl.load(ordered + at - 1, mask=follows, other=-1))
    tl.store(keys + run, key, mask=begins)
    tl.store(bounds + run, at, mask=begins)
    given = tl.load(order + at, mask=at < count, other=0)
    tl.store(places + given, tl.where(real, run, -1), mask=at < count)

    distinct = tl.load(changes + stop - 2, mask=stop > 1, other=0) + (stop > 0).to(tl.int64)
    tl.store(keys + at, -1, mask=(at >= distinct) & (at < size))
    tl.store(bounds + at, stop, mask=(at >= distinct) & (at <= size))
