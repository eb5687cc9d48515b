"""The same numbers in another type, on another device, or in other memory."""

from typing import Any

import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.spread.operands import local_rows
from halograph.spread.rules.reading import getters
from halograph.spread.strides import outline
from halograph.spread.tensor import Function, Spread, named, rule
from halograph.spread.versions import data_of

_CASTS = "to type type_as cpu cuda half bfloat16 float double bool byte char short int long cfloat"


def of_its_kind(value: Any) -> Any:
    """In place of a spread tensor, an empty plain one of its type and device."""
    if not isinstance(value, Spread):
        return value
    return torch.empty(0, dtype=value.dtype, device=value.device)


@rule(*named(_CASTS, Tensor))
def cast(func: Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    args = tuple(map(of_its_kind, args))
    kwargs = {name: of_its_kind(value) for name, value in kwargs.items()}
    if not isinstance(x, Spread):
        return func(x, *args, **kwargs)
    if "memory_format" not in kwargs:  # Asking an empty tensor leaves a lazy `local` unmade.
        empty = of_its_kind(x)
        result = func(empty, *args, **kwargs)
        if result is empty:
            return x
        if isinstance(result, str):
            return result
    local = func(x.local, *args, **kwargs)
    return x if local is x.local else x.like(local)


@rule(Tensor.pin_memory, Tensor.to_dense, *getters("real imag"))
def of_local(func: Function, x: Spread, *args: Any, **kwargs: Any) -> Spread:
    local = func(x.local, *args, **kwargs)
    return x if local is x.local else x.like(local)


@rule(*getters("data"))
def data(func: Function, x: Spread) -> Spread:
    """Caches must see a write through it, unless it is meant to pass autograd by."""
    return x.like(data_of(x.local) if x.local.requires_grad else x.local.detach())


@rule(Tensor.contiguous)
def contiguous(func: Function, x: Spread, memory_format: Any = torch.contiguous_format) -> Spread:
    if outline(x).is_contiguous(memory_format=memory_format):
        return x
    return x.like(x.local.clone(memory_format=memory_format))


@rule(Tensor.data.__set__)  # type: ignore[attr-defined]
def set_data(func: Function, x: Tensor, value: Tensor) -> Any:
    if not isinstance(x, Spread):
        return NotImplemented
    if value.dim() <= x.axis or value.size(x.axis) != x.rows.total:
        raise HalographError(
            f"A spread tensor of shape {list(x.whole_shape)} cannot take `.data` of shape "
            f"{list(value.shape)}, which has other rows. Use the new tensor in its place."
        )
    x.local.data = local_rows(value.detach(), x.rows, x.axis)
    if not x.local.requires_grad:  # What was kept for the old numbers goes by their version.
        torch.autograd.graph.increment_version(x.local)
    x.become(x.local, x.rows, x.axis)
    return None


@rule(torch.ops.aten.detach.default)
def detach_within_torch(func: Function, x: Spread) -> Spread:
    """`torch.tensor(x)` begins so."""
    return x.like(x.local.detach())
