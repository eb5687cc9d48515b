"""Functions that add, remove, reorder or stretch axes, and where the spread one ends up."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.spread.operands import shared
from halograph.spread.rules.reading import getters
from halograph.spread.strides import with_outline
from halograph.spread.tensor import Function, Spread, named, rule


def listed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
    """The numbers of `f(1, 2)`, `f((1, 2))` or `f(size=(1, 2))`."""
    values = (*args, *kwargs.values())
    if len(values) == 1 and isinstance(values[0], Sequence):
        return [int(value) for value in values[0]]
    return [int(value) for value in values]


@rule(*named("unsqueeze"))
def unsqueeze(func: Function, input: Spread, dim: int) -> Spread:
    local = input.local.unsqueeze(dim)
    return input.like(local, input.axis + (int(dim) % local.dim() <= input.axis))


@rule(*named("squeeze"))
def squeeze(func: Function, input: Spread, *args: Any, **kwargs: Any) -> Any:
    if (dims := _squeezed(input, args, kwargs)) is None:
        return NotImplemented
    return input.like(input.local.squeeze(dims), input.axis - sum(d < input.axis for d in dims))


def _squeezed(x: Spread, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int] | None:
    """The axes that go, or None if the spread one is among them. One local row is no reason."""
    asked = listed(args, kwargs) if args or kwargs else range(x.dim())
    dims = [dim % x.dim() for dim in asked if x.whole_shape[dim] == 1]
    return None if x.axis in dims else dims


@rule(*named("transpose swapaxes swapdims"))
def transpose(func: Function, input: Spread, dim0: int, dim1: int) -> Spread:
    local = input.local.transpose(dim0, dim1)
    dim0, dim1 = dim0 % local.dim(), dim1 % local.dim()
    return input.like(local, {dim0: dim1, dim1: dim0}.get(input.axis, input.axis))


@rule(*named("t"), *getters("T"))
def reverse_axes(func: Function, input: Spread) -> Spread:
    return input.like(func(input.local), input.dim() - 1 - input.axis)


@rule(*getters("mT"))
def transpose_matrices(func: Function, input: Spread) -> Spread:
    return transpose(func, input, -2, -1)


@rule(*named("permute"))
def permute(func: Function, input: Spread, *args: Any, **kwargs: Any) -> Spread:
    dims = listed(args, kwargs)
    local = input.local.permute(dims)
    return input.like(local, [dim % local.dim() for dim in dims].index(input.axis))


@rule(*named("movedim moveaxis"))
def movedim(func: Function, input: Spread, source: Any, destination: Any) -> Spread:
    local = input.local.movedim(source, destination)
    sources, places = ([d % local.dim() for d in listed((x,), {})] for x in (source, destination))
    sources += [dim for dim in range(local.dim()) if dim not in sources]
    places += [dim for dim in range(local.dim()) if dim not in places]
    return input.like(local, places[sources.index(input.axis)])


@rule(Tensor.squeeze_)
def squeeze_(func: Function, x: Spread, *args: Any, **kwargs: Any) -> Spread:
    if (dims := _squeezed(x, args, kwargs)) is None:
        raise HalographError(
            "squeeze_() cannot remove the axis along which a tensor is spread over the workers. "
            "Write x = x.squeeze() instead."
        )
    x.become(x.local.squeeze_(dims), x.rows, x.axis - sum(dim < x.axis for dim in dims))
    return x


@rule(*named("unsqueeze_ transpose_ swapaxes_ swapdims_ t_", Tensor))
def rearrange_(func: Function, x: Spread, *args: Any, **kwargs: Any) -> Spread:
    view = getattr(x.like(x.local), func.__name__.removesuffix("_"))(*args, **kwargs)
    x.become(func(x.local, *args, **kwargs), x.rows, view.axis)
    return x


@rule(*named("expand broadcast_to"))
def expand(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, Spread):
        return NotImplemented
    sizes = listed(args, kwargs)
    axis = input.axis + len(sizes) - input.dim()
    if len(sizes) < input.dim() or sizes[axis] not in (-1, input.rows.total):
        return NotImplemented
    sizes[axis] = -1
    return input.like(input.local.expand(sizes), axis)


@rule(Tensor.expand_as)
def expand_as(func: Function, x: Tensor, other: Tensor) -> Any:
    if isinstance(x, Spread) or not isinstance(other, Spread):
        return expand(func, x, other.shape)
    from_end = other.axis - other.dim()
    if x.dim() >= -from_end and x.size(from_end) != 1:
        return x.expand(other.whole_shape)
    sizes = list(other.whole_shape)
    sizes[other.axis] = other.rows.count
    result = other.like(shared(x).expand(sizes))
    return result if other.rows.count > 1 else with_outline(result, x.expand(other.whole_shape))


@rule(torch.broadcast_tensors)
def broadcast_tensors(func: Function, *tensors: Tensor) -> tuple[Tensor, ...]:
    shape = torch.broadcast_shapes(*(x.shape for x in tensors))
    return tuple(x.expand(shape) for x in tensors)


@rule(*named("repeat tile"))
def repeat(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, Spread):
        return NotImplemented
    times, from_end = listed(args, kwargs), input.axis - input.dim()
    if len(times) >= -from_end and times[from_end] != 1:
        return NotImplemented
    local = func(input.local, times)
    return input.like(local, local.dim() + from_end)


@rule(torch.nn.functional.pad)
def pad(
    func: Function, input: Spread, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> Any:
    start = 2 * (input.dim() - 1 - input.axis)  # The pairs begin with the last axis.
    if mode != "constant" or any(pad[start : start + 2]):
        return NotImplemented
    return input.like(func(input.local, pad, mode, value))


@rule(torch.diag_embed)
def diag_embed(func: Function, input: Spread) -> Any:
    return NotImplemented if input.axis == input.dim() - 1 else input.like(func(input.local))
