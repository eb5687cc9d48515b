"""A spread tensor's part in autograd, which is that of its local tensor.

Within a backward pass a local tensor has `num_workers` times its true gradient, unless it is a
leaf that `mark_sharded` knows. Whatever the user gives or gets is the true one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.spread.operands import local_rows
from halograph.spread.rules.reading import getters
from halograph.spread.tensor import Function, Spread, rule

Gradients = Tensor | Sequence[Tensor | None] | None


def _factor(local: Tensor) -> int:
    """What autograd holds for `local` is so many times its gradient."""
    return 1 if current_worker().gradients.is_sharded(local) else group.num_workers()


def _times(tensor: Tensor, factor: int) -> Tensor:
    return tensor if factor == 1 else tensor * factor


def _true(grad: Tensor, factor: int) -> Tensor:
    return grad if factor == 1 else grad / factor


@rule(
    *getters("requires_grad is_leaf grad_fn retains_grad output_nr _version"),
    Tensor.is_inference,
    Tensor.retain_grad,
)
def of_local(func: Function, x: Spread) -> Any:
    return func(x.local)


@rule(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def set_requires_grad(func: Function, x: Spread, requires_grad: bool = True) -> Spread:
    x.local.requires_grad_(requires_grad)
    current_worker().gradients.mark_sharded(x.local)
    return x


@rule(*getters("grad"))
def get_grad(func: Function, x: Spread) -> Spread | None:
    grad = x.local.grad
    return None if grad is None else x.like(_true(grad, _factor(x.local)))


@rule(Tensor.grad.__set__, Tensor.grad.__delete__)  # type: ignore[union-attr]
def set_grad(func: Function, x: Spread, grad: Tensor | None = None) -> None:
    x.local.grad = None if grad is None else _times(_rows_of(grad, x), _factor(x.local))


def _rows_of(grad: Tensor, x: Spread) -> Tensor:
    if grad.shape != x.shape:
        raise RuntimeError(
            f"A gradient of shape {list(grad.shape)} does not fit a tensor of {list(x.shape)}."
        )
    return local_rows(grad, x.rows, x.axis)


@rule(Tensor.register_hook)
def register_hook(
    func: Function, x: Spread, hook: Callable[[Tensor | None], Tensor | None]
) -> RemovableHandle:
    rows, axis, factor = x.rows, x.axis, _factor(x.local)  # x itself would keep its graph alive.

    def on_local(grad: Tensor | None) -> Tensor | None:
        given = None if grad is None else _true(grad, factor)
        whole = None if given is None else Spread(given, rows, axis)
        changed = hook(whole)
        changed = whole if changed is None else changed  # Perhaps in place.
        return None if changed is None else _times(local_rows(changed, rows, axis), factor)

    return x.local.register_hook(on_local)


@rule(Tensor.register_post_accumulate_grad_hook)
def register_post_accumulate_grad_hook(
    func: Function, x: Spread, hook: Callable[[Tensor], None]
) -> RemovableHandle:
    return func(x.local, lambda _: hook(x))


class _Start(torch.autograd.Function):
    """Where a backward pass begins with the true gradient of a local tensor."""

    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        return local.view_as(local)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        current_worker().gradients.note_joint_loss()
        return _times(grad, group.num_workers())


def _starts(outputs: Any, grads: Gradients, differentiable: bool) -> tuple[list[Any], list[Any]]:
    """Collective: the plain tensors and gradients that stand for these."""
    outputs = _listed(outputs)
    starts, given = [], []
    for out, grad in zip(
        outputs, [None] * len(outputs) if grads is None else _listed(grads), strict=True
    ):
        with torch.set_grad_enabled(differentiable):
            if isinstance(out, Spread):
                if grad is None and out.numel() != 1:
                    raise RuntimeError("grad can be implicitly created only for scalar outputs")
                grad = torch.ones_like(out.local) if grad is None else _rows_of(grad, out)
            elif isinstance(grad, Spread):
                grad = grad.whole("a plain tensor's gradient")
        with torch.enable_grad():
            starts.append(_Start.apply(out.local) if isinstance(out, Spread) else out)
        given.append(grad)
    return starts, given


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _locals(inputs: Any) -> list[Any]:
    return [x.local if isinstance(x, Spread) else x for x in _listed(inputs)]


@rule(torch.autograd.backward)
def backward(
    func: Function, tensors: Any, grad_tensors: Gradients = None, inputs: Any = None, **options: Any
) -> None:
    starts, grads = _starts(tensors, grad_tensors, bool(options.get("create_graph")))
    func(starts, grads, inputs=None if inputs is None else _locals(inputs), **options)


@rule(Tensor.backward)
def backward_from(func: Function, x: Tensor, gradient: Gradients = None, **options: Any) -> None:
    backward(torch.autograd.backward, x, gradient, **options)


@rule(torch.autograd.grad)
def grad(
    func: Function, outputs: Any, inputs: Any, grad_outputs: Gradients = None, **options: Any
) -> tuple[Tensor | None, ...]:
    if options.get("is_grads_batched"):
        raise HalographError(
            "torch.autograd.grad cannot batch gradients over workers. Leave is_grads_batched "
            "(or vectorize) out, and ask for one gradient at a time."
        )
    differentiable = bool(options.get("create_graph"))
    starts, given = _starts(outputs, grad_outputs, differentiable)
    found = func(starts, _locals(inputs), given, **options)
    with torch.set_grad_enabled(differentiable):
        return tuple(
            x.like(_true(grad, _factor(x.local)))
            if isinstance(x, Spread) and grad is not None
            else grad
            for x, grad in zip(_listed(inputs), found, strict=True)
        )
