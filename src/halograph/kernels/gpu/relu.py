from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.csr import sum_dtype
from halograph.kernels.gpu.launch import OPTIONS

_BLOCK = 1024


def pass_where_positive(grad: Tensor, result: Tensor, scale: float) -> Tensor:
    out = torch.empty_like(grad)
    factor = torch.full((1,), scale, dtype=sum_dtype(grad.dtype), device=grad.device)
    _pass[(triton.cdiv(grad.numel(), _BLOCK),)](
        grad, result, out, grad.numel(), factor, _BLOCK, **OPTIONS
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _pass(
    grad: tl.tensor,
    result: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
) -> Any:
    first = tl.program_id(0).to(tl.int64) * BLOCK
    at = first + tl.arange(0, BLOCK)
    if first + BLOCK <= count:  # A mask that may end anywhere would rule out wide loads.
        _pass_at(grad, result, out, scale, at, None)
    else:
        _pass_at(grad, result, out, scale, at, at < count)


@triton.jit
def _pass_at(
    grad: tl.tensor,
    result: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
) -> Any:
    passed = tl.load(grad + at, mask=mask).to(scale.dtype.element_ty) * tl.load(scale)
    blocked = tl.load(result + at, mask=mask).to(scale.dtype.element_ty) <= 0
    tl.store(out + at, tl.where(blocked, 0, passed).to(out.dtype.element_ty), mask=mask)
