"""Holding a GPU's kernel against torch: for its result, and for its time."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from halograph.kernels import csr
from halograph.runtime import clock
from halograph.runtime.context import current_runtime

Route = Callable[[], list[Tensor]]

_TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 4e-3}
_TIMED_CALLS = 3
_PIECE = 2**24  # Numbers compared at a time.


@dataclass
class Sample:
    """Numbers to check with. The real ones may be all zero, and torch's generator is not ours."""

    device: torch.device
    dtype: torch.dtype
    width: int
    _draws: int = 0

    def noise(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        self._draws += 1
        generator = torch.Generator(self.device).manual_seed(self._draws)
        return torch.randn(shape, generator=generator, device=self.device).to(dtype or self.dtype)

    def rows(self, count: int = 40) -> Tensor:
        return self.noise(count, self.width)

    @cached_property
    def matrix(self) -> csr.Csr:
        """40 x 40, with empty rows and a hub each way."""
        lengths = np.append(np.arange(39) % 5, csr.GPU_HUB_ENTRIES * 2 + 9)
        columns = np.arange(lengths.sum()) * 7 % 40 * (np.arange(lengths.sum()) % 2)
        return csr.Csr(np.concatenate([[0], np.cumsum(lengths)]), columns, 40, self.device)


def outcome(route: Callable[..., object], arguments: object, exact: bool = False) -> list[Tensor]:
    """What `route` returns for a copy of the arguments, or else leaves in them, and the gradients
    that they require. `exact` takes 64 bits, since in 32 a dense product might round to TF32."""

    def copy(tensor: Tensor) -> Tensor:
        dtype = torch.float64 if exact and tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad)

    copies = tree_map_only(Tensor, copy, arguments)
    result = route(*copies)
    given = [t for t in tree_leaves(copies) if isinstance(t, Tensor)]
    results = given if result is None else tree_leaves(result)
    if leaves := [tensor for tensor in given if tensor.requires_grad]:
        sample = Sample(leaves[0].device, torch.bfloat16, 0)  # So few digits fit every type.
        grads = [sample.noise(*out.shape).to(out.dtype) for out in results]
        results.extend(torch.autograd.grad(results, leaves, grads))
    return [tensor.detach() for tensor in results]


def prefer_triton(
    operation: str, device: torch.device, ours: Route, theirs: Route, *, race: str | None = None
) -> bool:
    """Whether `ours` runs and agrees with `theirs`.

    If `race` names their library, ours must also be the faster, unless torch has been asked for
    deterministic algorithms. An error from `theirs` is raised.
    """
    # A check may run under the user's autocast or checkpoint, and must be no part of either.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.autocast(device.type, enabled=False), unhooked:
        chosen = _agrees(operation, ours, theirs)
        if chosen and race and not torch.are_deterministic_algorithms_enabled():
            chosen = _seconds(device, ours) <= _seconds(device, theirs)
    routes = current_runtime().kernel_choices.routes
    routes.setdefault(operation, set()).add("triton" if chosen else race or "torch")
    return chosen


def _agrees(operation: str, ours: Route, theirs: Route) -> bool:
    expected = theirs()
    try:
        if all(_close(*pair) for pair in zip(ours(), expected, strict=True)):
            return True
        problem = "gave a result that differs from torch's"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # No Triton, no C compiler for it, an old card, a compiler's bug.
        problem = f"failed ({type(error).__name__}: {str(error).strip()[-200:]})"
    if operation not in (warned := current_runtime().kernel_choices.warned):
        warned.add(operation)
        warnings.warn(
            f"Halograph's GPU kernel for `{operation}` {problem}. torch's own route runs instead, "
            "with the same results but perhaps more time and memory.",
            stacklevel=2,
        )
    return False


def _close(ours: Tensor, theirs: Tensor) -> bool:
    """Row by row, so that a hub's large sums hide no error elsewhere."""
    if not theirs.is_floating_point():
        return torch.equal(ours, theirs)
    if ours.shape != theirs.shape or not theirs.numel():
        return ours.shape == theirs.shape
    if theirs.numel() > _PIECE and len(theirs) > 1:
        return all(map(_close, ours.chunk(2), theirs.chunk(2)))
    size = theirs.abs().nan_to_num_(0, 0)
    size = size.amax(-1, keepdim=True).add_(size.mean())
    near = (ours - theirs).abs_() <= _TOLERANCE[ours.dtype] * size
    return bool((near | ~(ours.isfinite() | theirs.isfinite())).all())


def _seconds(device: torch.device, function: Route) -> float:
    moments = [clock.now(device)]
    for _ in range(_TIMED_CALLS):
        function()
        moments.append(clock.now(device))
    return min(map(clock.seconds, moments, moments[1:]))
