"""A spread tensor's part in autograd, which is that of its local tensor."""

from typing import Any

from torch import Tensor

from halograph.cluster.worker import current_worker
from halograph.spread.rules.reading import getters
from halograph.spread.tensor import Function, Spread, rule


@rule(*getters("requires_grad is_leaf grad_fn retains_grad _version"), Tensor.is_inference)
def of_local(func: Function, x: Spread) -> Any:
    return func(x.local)


@rule(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def set_requires_grad(func: Function, x: Spread, requires_grad: bool = True) -> Spread:
    x.local.requires_grad_(requires_grad)
    current_worker().gradients.mark_sharded(x.local)
    return x


@rule(*getters("grad"))
def get_grad(func: Function, x: Spread) -> Spread | None:
    return None if x.local.grad is None else x.like(x.local.grad)
