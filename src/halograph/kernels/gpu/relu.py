import torch
import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.gpu.launch import OPTIONS, as_scalar

_BLOCK = 1024


def relu_backward(grad: Tensor, result: Tensor, scale: float) -> Tensor:
    out = torch.empty_like(grad)
    factor = as_scalar(scale, grad)
    if count := grad.numel():
        _pass[(triton.cdiv(count, _BLOCK),)](grad, result, out, count, factor, _BLOCK, **OPTIONS)
    return out


@triton.jit(do_not_specialize=["count"])
def _pass(
    grad: tl.tensor,
    result: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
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
) -> None:
    passed = tl.load(grad + at, mask=mask).to(scale.dtype.element_ty) * tl.load(scale)
    blocked = tl.load(result + at, mask=mask).to(scale.dtype.element_ty) <= 0
    tl.store(out + at, tl.where(blocked, 0, passed).to(out.dtype.element_ty), mask=mask)
