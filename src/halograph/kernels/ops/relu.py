"""ReLU written into pooled buffers, and its backward pass with a scale."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halograph.kernels import choice
from halograph.kernels.cpu import simd
from halograph.kernels.cpu.jit import kernel
from halograph.kernels.cpu.simd import load, multiply, positive_bits, stream, where_bits
from halograph.kernels.csr import sum_dtype
from halograph.runtime import buffers, threads

_STRETCH = 2**17  # Numbers.
_WORD = simd.lanes(32)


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
    flat = threads.as_array(result).reshape(1, result.numel())
    rows = len(result) if make else flat.size
    width, array = flat.size // max(rows, 1), words.numpy()
    step = 32 * max(1, _STRETCH // (32 * max(width, 1)))  # Each stretch starts a word.

    def run_part(part: int) -> None:
        first, stop = part * step, min((part + 1) * step, rows)
        if make:
            make(first, stop)
        _signs_on_cpu(first * width // 32, -(-stop * width // 32), flat, array, _WORD)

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
    source, target = (threads.as_array(tensor).reshape(1, out.numel()) for tensor in (grad, out))
    arguments = (source, signs.numpy(), target, source.dtype.type(scale), _WORD)
    threads.run_rows(_pass_on_cpu, len(signs), source.size, *arguments)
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
def _signs_on_cpu(first: int, stop: int, result: np.ndarray, words: np.ndarray, lanes: Any) -> None:
    """`result` is one long row, as are the matrices below. Only its last word can be ragged."""
    for word in range(first, min(stop, result.size // 32)):
        words[word] = positive_bits(load(result, 0, 32 * word, lanes))
    if result.size < 32 * stop:
        words[-1] = 0
        for bit in range(result.size % 32):
            words[-1] |= (not result[0, 32 * (stop - 1) + bit] <= 0) << bit


@kernel
def _pass_on_cpu(
    first: int,
    stop: int,
    grad: np.ndarray,
    words: np.ndarray,
    out: np.ndarray,
    scale: float,
    lanes: Any,
) -> None:
    for word in range(first, min(stop, grad.size // 32)):
        passed = multiply(load(grad, 0, 32 * word, lanes), scale)
        stream(out, 0, 32 * word, where_bits(words[word], passed))
    for at in range(max(32 * first, grad.size // 32 * 32), min(32 * stop, grad.size)):
        out[0, at] = grad[0, at] * scale if words[-1] >> at % 32 & 1 else 0
