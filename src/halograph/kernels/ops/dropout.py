"""Keyed dropout: whether a number is kept is a hash of a key, its row's id and its column.

So a mask depends on neither the worker that holds the row nor the device, and the backward pass
computes it again instead of storing it.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import njit, types
from numba.extending import intrinsic
from torch import Tensor

from halograph.kernels import choice
from halograph.kernels.cpu.jit import kernel
from halograph.kernels.cpu.simd import prefetch_row
from halograph.kernels.csr import sum_dtype
from halograph.kernels.first_order import first_order
from halograph.kernels.ops.relu import pass_where_positive, signs_of
from halograph.runtime import buffers, threads

# The constants of C. Wellons's lowbias32 mixer, and 2^32 over the golden ratio.
MIX_1, MIX_2, STRIDE = 0x7FEB352D, 0x846CA68B, 0x9E3779B9
_LOW = 0xFFFFFFFF


def _mix(h: Any) -> Any:
    """A bijection on 32 bits, for Python integers and int64 tensors."""
    h = (h ^ h >> 16) * MIX_1 & _LOW
    h = (h ^ h >> 15) * MIX_2 & _LOW
    return h ^ h >> 16


def threshold(p: float) -> int:
    """A number is kept when the top 31 bits of its hash are at least this."""
    return min(round(p * 2**31), 2**31 - 1)


def keep_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def reference(x: Tensor, ids: Tensor, key: int, p: float) -> Tensor:
    start = _mix((ids & _LOW) ^ (key & _LOW))
    twist = _mix((start + (ids >> 32) + (key >> 32)) & _LOW)
    steps = torch.arange(x.size(1), device=x.device) * STRIDE
    hashes = _mix((start[:, None] + steps) & _LOW ^ twist[:, None])
    return torch.where(hashes >> 1 >= threshold(p), x * keep_scale(p), 0)


def dropout(x: Tensor, ids: Tensor, key: int, p: float) -> Tensor:
    """Drop numbers of x [rows, width], given int64 `ids` [rows] and a key below 2^63."""
    return _Dropout.apply(x, ids, key, p)


def relu_dropout_(x: Tensor, ids: Tensor, key: int, p: float) -> Tensor:
    """`dropout(x.relu())` in one pass and in place, keeping only signs for backward."""
    return _ReluDropout.apply(x.contiguous(), ids, key, p)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ids: Tensor, key: int, p: float) -> Tensor:
        ctx.mask = (ids, key, p)
        return _drop(x.contiguous(), buffers.empty_like(x), ids, key, p, relu=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Dropout.apply(grad, *ctx.mask), None, None, None


class _ReluDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ids: Tensor, key: int, p: float) -> Tensor:
        if choice.on_numba(x.device) and x.dtype == sum_dtype(x.dtype):
            array, mask = threads.as_array(x), (ids.numpy(), key, threshold(p))
            numbers = map(array.dtype.type, (keep_scale(p), 0))
            arguments = (None, array, *mask, *numbers)
            signs = signs_of(x, lambda first, stop: _drop_on_cpu(first, stop, *arguments))
        else:
            signs = signs_of(_drop(x, x, ids, key, p, relu=True))
        ctx.mark_dirty(x)
        ctx.save_for_backward(signs)
        ctx.scale = keep_scale(p)
        return x

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return pass_where_positive(grad, ctx.saved_tensors[0], ctx.scale), None, None, None


def _drop(x: Tensor, out: Tensor, ids: Tensor, key: int, p: float, *, relu: bool) -> Tensor:
    assert ids.shape == x.shape[:1]
    if not choice.on_numba(x.device):
        usable = x.numel() and _triton_works(x.size(1), x.dtype, x.device, relu)
        return (_by_triton if usable else _by_torch)(x, out, ids, key, p, relu)
    if x.dtype != sum_dtype(x.dtype):  # Numba's plain loops know no half types.
        wide = buffers.empty(x.shape, torch.float32, x.device).copy_(x)
        return out.copy_(_drop(wide, wide, ids, key, p, relu=relu))
    source, target = threads.as_array(x), threads.as_array(out)
    scale, floor = source.dtype.type(keep_scale(p)), source.dtype.type(0 if relu else -np.inf)
    # LLVM vectorises a loop over two arrays only if they are apart, or known to be the same.
    arrays = (None if x is out else source, target, ids.numpy())
    threads.run_rows(_drop_on_cpu, len(x), x.numel(), *arrays, key, threshold(p), scale, floor)
    return out


def _by_triton(x: Tensor, out: Tensor, ids: Tensor, key: int, p: float, relu: bool) -> Tensor:
    from halograph.kernels.gpu.dropout import drop

    drop(x, out, ids, key, threshold(p), keep_scale(p), relu)
    return out


def _by_torch(x: Tensor, out: Tensor, ids: Tensor, key: int, p: float, relu: bool) -> Tensor:
    return out.copy_(reference(x.relu() if relu else x, ids, key, p))


@cache
def _triton_works(width: int, dtype: torch.dtype, device: torch.device, relu: bool) -> bool:
    x = choice.noise(torch.empty(0, dtype=dtype, device=device), 70, width)
    arguments = (torch.arange(70, device=device) * 3**20, 3**39, 0.3, relu)
    return choice.prefer_triton(
        "dropout",
        device,
        lambda: _by_triton(x, torch.empty_like(x), *arguments),
        lambda: _by_torch(x, torch.empty_like(x), *arguments),
    )


@intrinsic
def _mix_on_cpu(_: Any, start: Any, column: Any, twist: Any) -> Any:
    """The mix of (start + column * STRIDE) ^ twist. Numba would work in 64 bits."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = args[0].type
        h = builder.xor(builder.add(args[0], builder.mul(args[1], word(STRIDE))), args[2])
        for shift, factor in ((16, MIX_1), (15, MIX_2), (16, 1)):
            h = builder.mul(builder.xor(h, builder.lshr(h, word(shift))), word(factor))
        return h

    return types.uint32(types.uint32, types.uint32, types.uint32), generate


@njit(inline="always")
def is_kept(id: int, column: int, key: int, least: int) -> bool:
    """For kernels. In a loop over columns, LLVM lifts out what depends on the id alone."""
    start = _mix_on_cpu(id, 0, key)
    twist = _mix_on_cpu(start + (id >> 32) + (key >> 32), 0, 0)
    return bool(_mix_on_cpu(start, column, twist) >= np.uint32(2 * least))


@kernel
def _drop_on_cpu(
    first: int,
    stop: int,
    x: np.ndarray | None,
    out: np.ndarray,
    ids: np.ndarray,
    key: int,
    least: int,
    scale: float,
    floor: float,
) -> None:
    for row in range(first, stop):
        at, id = np.uint64(row), ids[row]
        prefetch_row(out, row + 16)
        if x is not None:
            prefetch_row(x, row + 16)
        for column in range(out.shape[1]):
            value = out[at, column] if x is None else x[at, column]
            keep = is_kept(id, column, key, least) & (not value < floor)
            out[at, column] = value * scale if keep else np.float32(0)
