"""How the sparse kernels divide their work.

A program takes a few spans and a tile of columns, and steps through the spans' entries together.
Spans are at most one hub segment long and are grouped by length, so programs take similar times.
Each row is summed in the order of its entries by one program: there are no atomics.

Every block has two dimensions, [ROWS, 1] or [1, COLUMNS]: Triton 3.6 fails to compile a loop
that uses one mask both flat and broadcast.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.csr import Spans

_TILE = 128  # Columns.
_NUMBERS = 2048  # In a program's block: 16 for each thread of four warps.
_MOST_SPANS = 128

OPTIONS = {"enable_fp_fusion": True}  # Triton's default for it differs between versions.


def block_shape(width: int) -> tuple[int, int]:
    """The rows and columns that one program takes of a matrix of this width."""
    columns = min(_TILE, triton.next_power_of_2(max(width, 1)))
    return min(_MOST_SPANS, _NUMBERS // columns), columns


def addressable(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """An empty tensor has no address to give."""
    return tuple(a.new_empty(1) if isinstance(a, Tensor) and not a.numel() else a for a in args)


def over_spans(kernel: Any, spans: Spans, width: int, *args: Any, **constants: Any) -> None:
    """Launch `kernel(order, starts, stops, count, first, *args)` for each tile of columns."""
    rows, columns = block_shape(width)
    constants |= {"WIDTH": width, "ROWS": rows, "COLUMNS": columns} | OPTIONS
    args = addressable(args)
    for first in range(0, width if len(spans) else 0, columns):
        kernel[(triton.cdiv(len(spans), rows),)](
            spans.by_length, spans.starts, spans.stops, len(spans), first, *args, **constants
        )


@triton.jit
def own_spans(
    order: tl.tensor, starts: tl.tensor, stops: tl.tensor, count: tl.tensor, ROWS: tl.constexpr
) -> Any:
    """This program's spans [ROWS, 1]: numbers, first entries, lengths, and which are real."""
    slots = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    real = slots < count
    span = tl.load(order + slots, mask=real, other=0).to(tl.int64)
    start = tl.load(starts + span, mask=real, other=0)
    length = (tl.load(stops + span, mask=real, other=0) - start).to(tl.int32)
    return span, start, length, real


@triton.jit
def load_rows(
    matrix: tl.tensor, rows: tl.tensor, live: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> Any:
    """[rows, columns] in the type of sums, and zero outside the live rows. `rows` is 64-bit."""
    mask = live & (columns < WIDTH)
    block = tl.load(matrix + rows * WIDTH + columns, mask=mask, other=0)
    return block.to(tl.float64 if matrix.dtype.element_ty == tl.float64 else tl.float32)


@triton.jit
def store_rows(
    matrix: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    block: tl.tensor,
    WIDTH: tl.constexpr,
) -> Any:
    mask = live & (columns < WIDTH)
    address = matrix + rows * WIDTH + columns
    tl.store(address, block.to(matrix.dtype.element_ty), mask=mask)
