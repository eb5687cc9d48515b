import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.gpu import launch
from halograph.kernels.gpu.launch import load_rows, own_rows, own_tile, store_rows
from halograph.kernels.ops.hubs import Cut

_BLOCK = 128


def cut_hubs(indptr: Tensor, entries: int, limit: int) -> Cut:
    rows, slots = len(indptr) - 1, entries // (limit // 2)
    cut = Cut._make(indptr.new_empty(size) for size in (rows, slots, slots, slots, slots))
    stride = triton.next_power_of_2(rows) // 2
    grid = (triton.cdiv(max(rows, slots), _BLOCK),)
    _cut[grid](indptr, rows, slots, stride, cut, limit, _BLOCK, **launch.OPTIONS)
    return cut


def join_segments(partial: Tensor, cut: Cut, reduce: str, out: Tensor, resumes: bool) -> None:
    if not partial.numel():
        return
    width, columns = out.size(1), launch.tile_width(out.size(1))
    rows, warps = launch.block_shape(width, columns, (partial, out))
    _join[(triton.cdiv(len(partial), rows), triton.cdiv(width, columns))](
        partial, cut.rows, cut.counts, len(partial), out, reduce == "max", resumes,
        width, rows, columns, num_warps=warps, **launch.OPTIONS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows", "slots", "stride"])
def _cut(
    indptr: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    stride: tl.tensor,
    cut: tl.tuple,
    LIMIT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes a block of rows, and the block of slots with the same numbers."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    start = tl.load(indptr + at, mask=at < rows, other=0)
    stop = tl.load(indptr + at + 1, mask=at < rows, other=0)
    tl.store(cut.row_stops + at, tl.where(stop - start > LIMIT, start, stop), mask=at < rows)

    real, last_entry, row = at < slots, (at + 1) * (LIMIT // 2) - 1, tl.zeros_like(at)
    while stride > 0:
        inside = real & (row + stride < rows)
        begins = tl.load(indptr + row + stride, mask=inside, other=0)
        row = tl.where(inside & (begins <= last_entry), row + stride, row)
        stride //= 2
    start, stop = tl.load(indptr + row), tl.load(indptr + row + 1)
    first = start + (at - start // (LIMIT // 2)) * LIMIT
    is_segment = (stop - start > LIMIT) & (first < stop)
    count = tl.where(is_segment & (first == start), (stop - start + LIMIT - 1) // LIMIT, 0)
    tl.store(cut.rows + at, row, mask=real)
    tl.store(cut.starts + at, tl.where(is_segment, first, 0), mask=real)
    tl.store(cut.stops + at, tl.where(is_segment, tl.minimum(first + LIMIT, stop), 0), mask=real)
    tl.store(cut.counts + at, count, mask=real)


@triton.jit(do_not_specialize=["slots"])
def _join(
    partial: tl.tensor,
    rows: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    IS_MAX: tl.constexpr,
    RESUMES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    slot, real = own_rows(slots, ROWS)
    count = tl.load(counts + slot, mask=real, other=0).to(tl.int32)
    is_hub, tile = count > 0, own_tile(0, COLUMNS)
    row = tl.load(rows + slot, mask=is_hub, other=0)
    running = load_rows(partial, slot, is_hub, tile, WIDTH)
    step, longest = 1, tl.max(count)
    while step < longest:
        live = step < count
        running = _with(running, load_rows(partial, slot + step, live, tile, WIDTH), live, IS_MAX)
        step += 1
    if RESUMES:
        running = _with(running, load_rows(out, row, is_hub, tile, WIDTH), is_hub, IS_MAX)
    store_rows(out, row, is_hub, tile, running, WIDTH)


@triton.jit
def _with(running: tl.tensor, more: tl.tensor, live: tl.tensor, IS_MAX: tl.constexpr) -> tl.tensor:
    if IS_MAX:
        running = tl.where(live & ((more > running) | (more != more)), more, running)
    else:
        running += more.to(running.dtype)
    return running
