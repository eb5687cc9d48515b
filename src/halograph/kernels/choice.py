"""Which code runs an operation: Numba on a CPU, and on a GPU our Triton kernel or torch's own.

A Triton kernel must first give torch's result, on random numbers, for each shape that it meets.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halograph.runtime import clock

_TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 4e-3}
_TIMED_CALLS = 3
_PIECE = 2**24  # Numbers compared at a time.

_ran: dict[str, set[str]] = defaultdict(set)
_warned: set[str] = set()


def on_numba(device: torch.device) -> bool:
    return device.type == "cpu"


def summary() -> dict[str, list[str]]:
    """For each operation, the GPU routes that this process has chosen."""
    return {operation: sorted(routes) for operation, routes in sorted(_ran.items())}


def noise(like: Tensor, *shape: int) -> Tensor:
    """Numbers to check with. The real ones may be all zero, and torch's generator is not ours."""
    generator = torch.Generator(like.device).manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, device=like.device).to(like.dtype)


def prefer_triton(
    operation: str,
    device: torch.device,
    ours: Callable[[], Any],
    theirs: Callable[[], Any],
    *,
    race: str | None = None,
) -> bool:
    """Whether `ours` runs and agrees with `theirs`, each giving a tensor or a tuple of them.

    If `race` names their library, ours must also be the faster, unless torch has been asked for
    deterministic algorithms. An error from `theirs` is raised.
    """
    # A check may run under the user's autocast or checkpoint, and must be no part of either.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.autocast(device.type, enabled=False), unhooked:
        chosen = _agrees(operation, ours, theirs)
        if chosen and race and not torch.are_deterministic_algorithms_enabled():
            chosen = _seconds(device, ours) <= _seconds(device, theirs)
    _ran[operation].add("triton" if chosen else race or "torch")
    return chosen


def _agrees(operation: str, ours: Callable[[], Any], theirs: Callable[[], Any]) -> bool:
    expected = _as_tuple(theirs())
    try:
        if all(map(_close, _as_tuple(ours()), expected)):
            return True
        problem = "gave a result that differs from torch's"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # No Triton, no C compiler for it, an old card, a compiler's bug.
        problem = f"failed ({type(error).__name__}: {str(error).strip()[-200:]})"
    if operation not in _warned:
        _warned.add(operation)
        warnings.warn(
            f"Halograph's GPU kernel for `{operation}` {problem}. torch's own route runs instead, "
            "with the same results but perhaps more time and memory.",
            stacklevel=2,
        )
    return False


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def _close(ours: Tensor, theirs: Tensor) -> bool:
    """Row by row, so that a hub's large sums hide no error elsewhere."""
    if ours.shape != theirs.shape or not theirs.numel():
        return ours.shape == theirs.shape
    if theirs.numel() > _PIECE and len(theirs) > 1:
        return all(map(_close, ours.chunk(2), theirs.chunk(2)))
    size = theirs.abs().nan_to_num_(0, 0)
    size = size.amax(-1, keepdim=True).add_(size.mean())
    near = (ours - theirs).abs_() <= _TOLERANCE[ours.dtype] * size
    return bool((near | ~(ours.isfinite() | theirs.isfinite())).all())


def _seconds(device: torch.device, function: Callable[[], Any]) -> float:
    moments = [clock.now(device)]
    for _ in range(_TIMED_CALLS):
        function()
        moments.append(clock.now(device))
    return min(map(clock.seconds, moments, moments[1:]))
