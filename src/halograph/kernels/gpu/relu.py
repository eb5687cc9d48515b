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


@triton.jit
def _pass(
    grad: tl.tensor,
    result: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
) -> Any:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    passed = tl.load(grad + at, mask=at < count).to(scale.dtype.element_ty) * tl.load(scale)
    blocked = tl.load(result + at, mask=at < count).to(scale.dtype.element_ty) <= 0
    tl.store(out + at, tl.where(blocked, 0, passed).to(out.dtype.element_ty), mask=at < count)
