from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.csr import sum_dtype
from halograph.kernels.gpu.launch import OPTIONS, block_shape, load_rows, store_rows, tile_width


def drop(
    x: Tensor, out: Tensor, ids: Tensor, key: int, least: int, scale: float, relu: bool
) -> None:
    width, columns = x.size(1), tile_width(x.size(1))
    rows, warps = block_shape(width, columns, (x, out))
    # As a tensor, since Triton would round a Python float to 32 bits.
    factor = torch.full((1,), scale, dtype=sum_dtype(x.dtype), device=x.device)
    # The top bit keeps the key's type, and so the compiled code, the same for every key.
    _drop[(triton.cdiv(len(x), rows), triton.cdiv(width, columns))](
        x, out, ids, len(x), key - 2**63, least, factor, relu, width, rows, columns,
        num_warps=warps, **OPTIONS,
    )  # fmt: skip


@triton.jit
def mix(h: tl.tensor) -> Any:
    """The mixer of `kernels.dropout`, on uint32."""
    h = (h ^ (h >> 16)) * tl.full((), 0x7FEB352D, tl.uint32)
    h = (h ^ (h >> 15)) * tl.full((), 0x846CA68B, tl.uint32)
    return h ^ (h >> 16)


@triton.jit
def kept(ids: tl.tensor, columns: tl.tensor, key: tl.tensor, least: tl.tensor) -> Any:
    """Whether the numbers at these int64 ids and these columns, which broadcast, are kept."""
    start = mix((ids ^ key).to(tl.uint32))
    high = (ids >> 32) + ((key >> 32) & 0x7FFFFFFF)
    twist = mix(start + high.to(tl.uint32))
    hashed = mix((start + columns.to(tl.uint32) * tl.full((), 0x9E3779B9, tl.uint32)) ^ twist)
    return (hashed >> 1).to(tl.int32) >= least


@triton.jit(do_not_specialize=["count", "key", "least"])
def _drop(
    x: tl.tensor,
    out: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    key: tl.tensor,
    least: tl.tensor,
    scale: tl.tensor,
    RELU: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> Any:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    real, tile = row < count, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    block = load_rows(x, row, real, tile, WIDTH)
    keep = kept(tl.load(ids + row, mask=real, other=0), tile, key, least)
    block = tl.where(keep, block * tl.load(scale), 0)
    if RELU:
        block = tl.where(block < 0, 0, block)
    store_rows(out, row, real, tile, block, WIDTH)
