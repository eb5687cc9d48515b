"""How the sparse kernels divide their work.

A program takes a few spans and a tile of columns, and steps through the spans' entries together.
Spans are at most one hub segment long and are grouped by length, so programs take similar times.
Each row is summed in the order of its entries by one program: there are no atomics.

Every block has two dimensions, [ROWS, 1] or [1, COLUMNS]: Triton 3.6 fails to compile a loop
that uses one mask both flat and broadcast.
"""

import math
from collections.abc import Iterable
from typing import TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.csr import Spans, sum_dtype

Kernel: TypeAlias = triton.KernelInterface

MOST_ROWS = 128
_TILE = 128  # Columns.
_WARP = 32  # Threads.
_WARPS, _MOST_WARPS = 4, 16
_LOAD_BYTES = 16  # The widest load, and the alignment that Triton looks for in a pointer.

OPTIONS = {"enable_fp_fusion": True}  # Triton's default for it differs between versions.


def tile_width(width: int) -> int:
    """The columns that one program takes of a matrix of this width."""
    return min(_TILE, triton.next_power_of_2(max(width, 1)))


def block_shape(
    width: int, columns: int, arguments: Iterable[object], depth: int = 4
) -> tuple[int, int]:
    """The rows and warps of a program that takes `columns` of the matrices among `arguments`.

    Triton's loads are as wide as the rows' alignment allows, and the narrower they are, the more
    threads share a row. Each row costs each of them an index, a length and addresses, so the block
    is sized by `depth`, the most rows that one thread has a part in.
    """
    matrices = [a for a in arguments if isinstance(a, Tensor) and a.dim() == 2]
    size = max(4, *(matrix.element_size() for matrix in matrices))  # Of a number in a register.
    aligned = all(matrix.data_ptr() % _LOAD_BYTES == 0 for matrix in matrices)
    vector = math.gcd(width, _LOAD_BYTES // size) if aligned else 1
    loads = max(1, columns // vector)  # For one row.
    if loads <= _WARP:
        return min(MOST_ROWS, _WARPS * _WARP * depth // loads), _WARPS
    # Triton spreads a row over all the warps that it can, so give it as few as can hold the row.
    # One warp alone reads the row's index once, and sums along the row without a barrier.
    warp_loads = _WARP * depth * (2 if vector == 1 else 1)
    return max(1, warp_loads // loads), min(_MOST_WARPS, max(1, loads // warp_loads))


def addressable(args: tuple[object, ...]) -> tuple[object, ...]:
    """An empty tensor has no address to give."""
    return tuple(a.new_empty(1) if isinstance(a, Tensor) and not a.numel() else a for a in args)


def as_scalar(number: float, like: Tensor) -> Tensor:
    """In the type of sums, since Triton would round a Python float to 32 bits."""
    return torch.full((1,), number, dtype=sum_dtype(like.dtype), device=like.device)


def over_spans(
    kernel: Kernel, spans: Spans, width: int, *args: object, in_turn: bool = False, **constants: int
) -> None:
    """Launch `kernel(spans.arrays, count, first, *args)` over all tiles of columns.

    Tiles that add to the same numbers must run `in_turn`, which takes a launch for each.
    """
    if not len(spans) or not width:
        return
    columns = tile_width(width)
    rows, warps = block_shape(width, columns, args)
    constants |= {"WIDTH": width, "ROWS": rows, "COLUMNS": columns, "num_warps": warps} | OPTIONS
    args = addressable(args)
    tiles = 1 if in_turn else triton.cdiv(width, columns)
    for first in range(0, width, tiles * columns):
        grid = (triton.cdiv(len(spans), rows), tiles)
        kernel[grid](spans.arrays, len(spans), first, *args, **constants)


def over_rows(kernel: Kernel, matrix: Tensor, *args: object, depth: int = 4) -> None:
    """Launch `kernel(count, matrix, *args)`, which steps through whole rows a tile at a time."""
    if not matrix.numel():
        return
    count, width = matrix.shape
    columns = tile_width(width)
    rows, warps = block_shape(width, columns, (matrix, *args), depth)
    kernel[(triton.cdiv(count, rows),)](
        count, matrix, *args, WIDTH=width, ROWS=rows, COLUMNS=columns, num_warps=warps, **OPTIONS
    )


@triton.jit
def own_rows(count: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows [ROWS, 1], and which are real."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return rows, rows < count


@triton.jit
def own_tile(first: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """This program's columns [1, COLUMNS]."""
    return first + tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def own_spans(
    spans: tl.tuple, rows: tl.tensor, count: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's spans [ROWS, 1]: numbers, rows, first entries, lengths, and which are real."""
    order, starts, stops = spans
    span, real = own_rows(count, ROWS)
    if order is not None:
        span = tl.load(order + span, mask=real, other=0).to(tl.int64)
    start = tl.load(starts + span, mask=real, other=0)
    length = (tl.load(stops + span, mask=real, other=0) - start).to(tl.int32)
    row = span
    if rows is not None:
        row = tl.load(rows + span, mask=real, other=0)
    return span, row, start, length, real


@triton.jit
def load_rows(
    matrix: tl.tensor, rows: tl.tensor, live: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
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
) -> None:
    mask = live & (columns < WIDTH)
    address = matrix + rows * WIDTH + columns
    tl.store(address, block.to(matrix.dtype.element_ty), mask=mask)
