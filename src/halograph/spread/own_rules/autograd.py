"""Where all workers meet: hg.sum, hg.mean and the backward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_map_only

from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.sharded import reductions
from halograph.spread.own_rows import OwnRows, Partial, Tagged, own_rows
from halograph.spread.own_rules.call import Call, own_rule
from halograph.spread.rules.reading import getters
from halograph.spread.tensor import Spread


@own_rule(reductions.sum, reductions.mean)
def over_all_workers(call: Call) -> Any:
    if call.partials and call.function is reductions.mean:
        call.partials[0].refuse("hg.mean")
    if len(call.own) > 1:
        call.common_rows()
    for x in call.own:
        current_worker().gradients.mark_sharded(x)
    return call.function(*tree_map_only(Tagged, lambda x: x.local, call.args))


@own_rule(*getters("grad"))
def get_grad(call: Call) -> Any:
    x = call.args[0]
    if x.grad is None or not isinstance(x, OwnRows):
        return x.grad
    return _as_gradient_of(x, x.grad)


def _as_gradient_of(x: OwnRows, grad: Tensor) -> Tensor:
    """Autograd holds `num_workers` times the gradient, unless it knows x as a sharded leaf."""
    if grad.layout != torch.strided:
        return grad
    if not x.is_leaf and group.num_workers() > 1:
        grad = grad / group.num_workers()
    return own_rows(grad, x.rows, x.axis)


@own_rule(Tensor.backward, torch.autograd.backward, torch.autograd.grad)
def backward(call: Call) -> Any:
    """Collective, so a sum can be completed here, and own rows stand for all."""
    is_grad, options = call.function is torch.autograd.grad, dict(call.kwargs)
    roots = _listed(call.args[0])
    name = next((n for n in ("gradient", "grad_tensors", "grad_outputs") if n in options), "")
    grads = options.pop(name, None)
    grads = [None] * len(roots) if grads is None else _listed(grads)
    inputs = call.args[1] if is_grad else options.pop("inputs", None)
    inputs = None if inputs is None else _listed(inputs)
    with torch.enable_grad():
        starts = [_start(root) for root in roots]
        grads = [_beside(start, grad) for start, grad in zip(starts, grads, strict=True)]
        ends = tree_map_only(Tagged, get_gradient_edge, inputs)
    with torch._C._EnableTorchFunction():  # A checkpoint runs code with tags again.
        if not is_grad:
            return torch.autograd.backward(starts, grads, inputs=ends, **options)
        found = torch.autograd.grad(starts, ends, grads, **options)
    return tuple(
        _as_gradient_of(x, grad) if isinstance(x, OwnRows) and grad is not None else grad
        for x, grad in zip(inputs or (), found, strict=True)
    )


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _start(root: Any) -> Any:
    if isinstance(root, Partial):
        if root.kind != "sum":
            root.refuse("a backward pass")
        return reductions.all_reduce(root.local)
    return root.whole_face() if isinstance(root, OwnRows) else root


def _beside(start: Any, grad: Tensor | None) -> Tensor | None:
    local = grad.local if isinstance(grad, Tagged) else grad
    if isinstance(start, Spread) and local is not None and not isinstance(local, Spread):
        return start.like(local)
    return local
