"""ReLU written into pooled buffers, and its backward pass with a scale."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halograph.kernels import buffers, choice, threads
from halograph.kernels.csr import sum_dtype
from halograph.kernels.jit import kernel

_STRETCH = 2**18  # Numbers.
_BITS = np.uint32(1) << np.arange(32, dtype=np.uint32)


def relu(x: Tensor) -> Tensor:
    return _Relu.apply(x)


def reference(grad: Tensor, result: Tensor, scale: float) -> Tensor:
    out = buffers.empty_like(grad)
    return torch.ops.aten.threshold_backward(grad, result, 0, grad_input=out).mul_(scale)


def signs_of(result: Tensor, make: Callable[[int, int], None] | None = None) -> Tensor:
    """What the backward pass needs of a contiguous result: on the CPU, one bit of each number.

    There, `make(first, stop)` may fill in those rows just before, so that they are still in cache.
    """
    if not choice.on_numba(result.device) or result.dtype != sum_dtype(result.dtype):
        return result  # Numba's plain loops know no half types.
    words = result.new_empty(-(-result.numel() // 32), dtype=torch.uint32)
    flat = threads.as_array(result).reshape(-1)
    rows = len(result) if make else len(flat)
    width, array = len(flat) // max(rows, 1), words.numpy()
    step = 32 * max(1, _STRETCH // (32 * max(width, 1)))  # Each stretch starts a word.

    def run_part(part: int) -> None:
        first, stop = part * step, min((part + 1) * step, rows)
        if make:
            make(first, stop)
        _signs_on_cpu(first * width // 32, -(-stop * width // 32), flat, array)

    threads.run_parts(-(-rows // step), run_part)
    return words


def pass_where_positive(grad: Tensor, signs: Tensor, scale: float) -> Tensor:
    """ReLU's backward pass, times `scale`."""
    grad = grad.contiguous()
    if signs.is_floating_point():
        on_gpu = grad.numel() and not choice.on_numba(grad.device)
        route = _by_triton if on_gpu and _triton_works(grad.dtype, grad.device) else reference
        return route(grad, signs, scale)
    out = buffers.empty_like(grad)
    source, target = (threads.as_array(tensor).reshape(-1) for tensor in (grad, out))
    factor = source.dtype.type(scale)
    threads.run_rows(_pass_on_cpu, len(signs), len(source), source, signs.numpy(), target, factor)
    return out


def _by_triton(grad: Tensor, result: Tensor, scale: float) -> Tensor:
    from halograph.kernels.gpu import relu

    return relu.pass_where_positive(grad, result, scale)


@cache
def _triton_works(dtype: torch.dtype, device: torch.device) -> bool:
    x = choice.noise(torch.empty(0, dtype=dtype, device=device), 70, 33)
    arguments = (x, x.flip(0), 1.7)
    return choice.prefer_triton(
        "relu", device, lambda: _by_triton(*arguments), lambda: reference(*arguments)
    )


class _Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        result = torch.clamp_min(x, 0, out=buffers.empty_like(x))
        ctx.save_for_backward(signs_of(result))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _Gate.apply(grad, ctx.saved_tensors[0].detach())


class _Gate(torch.autograd.Function):
    """ReLU's backward pass, which is its own: a plain MLP keeps its second derivatives."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, signs: Tensor) -> Tensor:
        ctx.save_for_backward(signs)
        return pass_where_positive(grad, signs, 1.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Gate.apply(grad, ctx.saved_tensors[0]), None


@kernel
def _signs_on_cpu(first: int, stop: int, result: np.ndarray, words: np.ndarray) -> None:
    for word in range(first, stop):
        bits = np.uint32(0)
        for bit in range(min(32, len(result) - 32 * word)):
            passes = not result[np.uint64(32 * word + bit)] <= 0  # NaN passes, as in torch.
            bits = np.uint32(bits | (_BITS[bit] if passes else np.uint32(0)))
        words[word] = bits


@kernel
def _pass_on_cpu(
    first: int, stop: int, grad: np.ndarray, words: np.ndarray, out: np.ndarray, scale: float
) -> None:
    for word in range(first, stop):
        bits = words[word]
        for bit in range(min(32, len(grad) - 32 * word)):
            passed = grad[np.uint64(32 * word + bit)] * scale
            out[np.uint64(32 * word + bit)] = passed if bits & _BITS[bit] else np.float32(0)
