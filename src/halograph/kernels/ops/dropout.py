"""Keyed dropout, alone and after an activation: x / (1 - p) where hash(key, id, column) >= p.

So a mask depends on neither the worker that holds the row nor the device, and the backward pass
computes it again instead of storing it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.kernels.check import Sample
from halograph.kernels.first_order import first_order
from halograph.kernels.ops.relu import relu_backward, signs_of
from halograph.kernels.registry import Operation
from halograph.runtime import buffers

# The constants of C. Wellons's lowbias32 mixer, and 2^32 over the golden ratio.
MIX_1, MIX_2, STRIDE = 0x7FEB352D, 0x846CA68B, 0x9E3779B9
_LOW = 0xFFFFFFFF

# Below 2^63. On a GPU it may be an int64 tensor [1], whose number a CUDA graph does not freeze.
Key = int | Tensor


def reference(x: Tensor, ids: Tensor, key: Key, p: float) -> Tensor:
    start = _mix((ids & _LOW) ^ (key & _LOW))
    twist = _mix((start + (ids >> 32) + (key >> 32)) & _LOW)
    steps = torch.arange(x.size(1), device=x.device) * STRIDE
    hashes = _mix((start[:, None] + steps) & _LOW ^ twist[:, None])
    return torch.where(hashes >> 1 >= threshold(p), x * keep_scale(p), 0)


def _mix(h: Tensor) -> Tensor:
    """A bijection on the low 32 bits of int64 numbers."""
    h = (h ^ h >> 16) * MIX_1 & _LOW
    h = (h ^ h >> 15) * MIX_2 & _LOW
    return h ^ h >> 16


def threshold(p: float) -> int:
    """A number is kept when the top 31 bits of its hash are at least this."""
    return min(round(p * 2**31), 2**31 - 1)


def keep_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


@Operation
def drop(x: Tensor, out: Tensor, ids: Tensor, key: Key, p: float, relu: bool) -> Tensor:
    """Into `out`, which may be x. As the next, it is outside autograd."""
    return out.copy_(reference(x.relu() if relu else x, ids, key, p))


@Operation
def relu_drop_(x: Tensor, ids: Tensor, key: Key, p: float) -> Tensor:
    """Returns the `signs_of` the result."""
    return signs_of(drop(x, x, ids, key, p, True))


@Operation
def elu_dropout_(x: Tensor, ids: Tensor, key: Key, p: float) -> Tensor:
    """It overwrites x, and on a CPU makes no other tensor."""
    return dropout(F.elu(x, inplace=True), ids, key, p)


def dropout(x: Tensor, ids: Tensor, key: Key, p: float) -> Tensor:
    """Drop numbers of x [rows, width], given int64 `ids` [rows]."""
    assert ids.shape == x.shape[:1]
    return _Dropout.apply(x, ids, key, p)


def relu_dropout_(x: Tensor, ids: Tensor, key: Key, p: float) -> Tensor:
    """`dropout(x.relu())` in one pass and in place, keeping only signs for backward."""
    assert ids.shape == x.shape[:1]
    return _ReluDropout.apply(x.contiguous(), ids, key, p)


@drop.example(
    lambda x, out, ids, key, p, relu: (x.device, x.dtype, x.size(1), relu), [(False,), (True,)]
)
def _example(sample: Sample, relu: bool) -> tuple[object, ...]:
    ids = torch.arange(70, device=sample.device) * 3**20
    return sample.rows(70), sample.rows(70), ids, 3**39, 0.3, relu


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ids: Tensor, key: Key, p: float) -> Tensor:
        ctx.mask = (ids, key, p)
        return drop(x.contiguous(), buffers.empty_like(x), ids, key, p, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Dropout.apply(grad, *ctx.mask), None, None, None


class _ReluDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ids: Tensor, key: Key, p: float) -> Tensor:
        ctx.mark_dirty(x)
        ctx.save_for_backward(relu_drop_(x, ids, key, p))
        ctx.scale = keep_scale(p)
        return x

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return relu_backward(grad.contiguous(), ctx.saved_tensors[0], ctx.scale), None, None, None
