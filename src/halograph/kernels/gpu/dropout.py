import torch
import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.gpu import launch
from halograph.kernels.gpu.launch import load_rows, store_rows
from halograph.kernels.ops.dropout import Key, keep_scale, threshold


def drop(x: Tensor, out: Tensor, ids: Tensor, key: Key, p: float, relu: bool) -> Tensor:
    if not x.numel():
        return out
    width, columns = x.size(1), launch.tile_width(x.size(1))
    rows, warps = launch.block_shape(width, columns, (x, out))
    _drop[(triton.cdiv(len(x), rows), triton.cdiv(width, columns))](
        x, out, ids, len(x), *mask_for(x, key, p), relu, width, rows, columns,
        num_warps=warps, **launch.OPTIONS,
    )  # fmt: skip
    return out


def mask_for(x: Tensor, key: Key, p: float) -> tuple[Tensor, int, Tensor]:
    """The key, the threshold and the scale."""
    if not isinstance(key, Tensor):
        key = torch.full((1,), key, dtype=torch.int64, device=x.device)
    return key, threshold(p), launch.as_scalar(keep_scale(p), x)


@triton.jit
def mix(h: tl.tensor) -> tl.tensor:
    """The mixer of `ops.dropout`, on uint32."""
    h = (h ^ (h >> 16)) * tl.full((), 0x7FEB352D, tl.uint32)
    h = (h ^ (h >> 15)) * tl.full((), 0x846CA68B, tl.uint32)
    return h ^ (h >> 16)


@triton.jit
def kept(ids: tl.tensor, columns: tl.tensor, key: tl.tensor, least: tl.tensor) -> tl.tensor:
    """Whether the numbers at these int64 ids and these columns, which broadcast, are kept."""
    start = mix((ids ^ key).to(tl.uint32))
    high = (ids >> 32) + (key >> 32)
    twist = mix(start + high.to(tl.uint32))
    hashed = mix((start + columns.to(tl.uint32) * tl.full((), 0x9E3779B9, tl.uint32)) ^ twist)
    return (hashed >> 1).to(tl.int32) >= least


@triton.jit(do_not_specialize=["count", "least"])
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
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    real, tile = row < count, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    block = load_rows(x, row, real, tile, WIDTH)
    keep = kept(tl.load(ids + row, mask=real, other=0), tile, tl.load(key), least)
    block = tl.where(keep, block * tl.load(scale), 0)
    if RELU:
        block = tl.where(block < 0, 0, block)
    store_rows(out, row, real, tile, block, WIDTH)
