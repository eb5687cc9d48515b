"""Functions of each element by itself, under broadcasting."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from halograph.spread.operands import broadcast
from halograph.spread.tensor import Function, named, rule

_NAMES = (
    "add sub mul div true_divide neg abs pow sqrt rsqrt exp log sigmoid tanh relu square clamp "
    "eq ne lt le gt ge logical_not logical_and logical_or masked_fill detach clone"
)
_OPERATORS = (
    "__eq__ __ne__ __invert__ __and__ __or__ __pow__ __rsub__ __rtruediv__ float double long bool"
)


@rule(*named(_NAMES), *named(_OPERATORS, Tensor), *named("relu elu leaky_relu gelu", F))
def pointwise(func: Function, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("inplace") or not (local := broadcast([*args, *kwargs.values()])):
        return NotImplemented
    by_name = dict(zip(kwargs, local.operands[len(args) :], strict=True))
    return local.result(func(*local.operands[: len(args)], **by_name))
