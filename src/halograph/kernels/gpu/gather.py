"""Reaching the rows of a `Tiered` array. Kernels read pinned host memory in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.gpu.launch import OPTIONS, block_shape, own_tile, tile_width
from halograph.kernels.ops.gather import Tiered


def gather(array: Tiered, index: Tensor) -> Tensor:
    out = torch.empty((*index.shape, *array.shape[1:]), dtype=array.dtype, device=array.device)
    _launch(array, index, out, writes=False)
    return out


def scatter(array: Tiered, index: Tensor, rows: Tensor) -> None:
    _launch(array, index, rows.contiguous(), writes=True)


def _launch(array: Tiered, index: Tensor, rows: Tensor, *, writes: bool) -> None:
    if not rows.numel():
        return
    count, width, columns = index.numel(), array.width, tile_width(array.width)
    block, warps = block_shape(width, columns, [rows.view(count, width)])
    grid = (triton.cdiv(count, block), triton.cdiv(width, columns))
    _copy[grid](
        array, index.contiguous(), rows, count, writes, width, block, columns,
        num_warps=warps, **OPTIONS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _copy(
    array: tl.tuple,
    index: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    WRITES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    tile = own_tile(0, COLUMNS)
    row = tl.load(index + at, mask=at < count, other=-1)
    there, here = address(array, row, row >= 0, WIDTH) + tile, rows + at * WIDTH + tile
    live = (row >= 0) & (tile < WIDTH)
    if WRITES:
        tl.store(there, tl.load(here, mask=live), mask=live)
    else:
        tl.store(here, tl.load(there, mask=live, other=0), mask=(at < count) & (tile < WIDTH))


@triton.jit
def address(array: tl.tuple, rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Pointers to the first number of each of the live `rows`, wherever it lies."""
    rows = rows.to(tl.int64)
    if array[1] is None:
        pointers = array[0] + rows * WIDTH
    elif array[2] is None:
        pointers = array[1] + rows * WIDTH
    else:
        card, host, slots, bits = array
        page = rows >> bits
        slot = tl.load(slots + page, mask=live, other=-1)
        place = tl.where(slot >= 0, rows + ((slot - page) << bits), rows)
        tier = tl.where(slot >= 0, card, host)
        if len(rows.shape) == 2:  # Or Triton 3.9 would load one number at a time.
            tier = tl.multiple_of(tier, [16, 16])
        pointers = tier + place * WIDTH
    return pointers


@triton.jit
def load_items(array: tl.tuple, items: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Of a flat array, and zero where not `live`."""
    return tl.load(address(array, items, live, 1), mask=live, other=0)
