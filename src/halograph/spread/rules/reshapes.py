"""The same elements in the same order under another shape, which may merge the spread axis with
its neighbours, or part it from them again."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from halograph.spread.layout import Layout
from halograph.spread.strides import outline, with_outline
from halograph.spread.tensor import Function, Spread, named, rule


class Merged(Layout):
    """The rows of [outer, base, inner] as one axis. Each stays with its `base` row."""

    def __init__(self, base: Layout, outer: int, inner: int) -> None:
        def index() -> Tensor:
            return _spaced(base.index, outer, base.total, inner)

        times = outer * inner
        super().__init__(base.count * times, base.total * times, index, nodes=base.nodes)
        self.base, self.outer, self.inner = base, outer, inner

    @property
    def keys(self) -> Tensor:
        return _spaced(self.base.keys * self.outer, self.outer, 1, self.inner)


def _spaced(numbers: Tensor, outer: int, step: int, inner: int) -> Tensor:
    """[outer * numbers * inner]: (i * step + number) * inner + j."""
    i, j = (torch.arange(size, device=numbers.device) for size in (outer, inner))
    return ((i[:, None] * step + numbers)[..., None] * inner + j).flatten()


@rule(Tensor.view)
def view(func: Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, Spread) or "dtype" in kwargs or (args and type(args[0]) is torch.dtype):
        return NotImplemented
    shape = torch.empty(x.whole_shape, device="meta").view(*args, **kwargs).shape
    if not (place := _place_in(shape, x)):
        return NotImplemented
    result = Spread(x.local.view(_local_shape(shape, *place)), *place)
    return result if result.rows.count > 1 else with_outline(result, outline(x).reshape(shape))


@rule(*named("reshape flatten unflatten ravel"))
def reshape(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, Spread):
        return NotImplemented
    before = outline(input)
    after = func(before, *args, **kwargs)
    if after is before:
        return input
    if not (place := _place_in(after.shape, input)):
        return NotImplemented
    local = input.local
    if after.untyped_storage() is not before.untyped_storage():  # A single row would need no copy.
        local = local.clone(memory_format=torch.contiguous_format)
    result = Spread(local.reshape(_local_shape(after.shape, *place)), *place)
    return result if result.rows.count > 1 else with_outline(result, after)


@rule(Tensor.view_as, Tensor.reshape_as)
def shaped_as(func: Function, x: Tensor, other: Tensor) -> Tensor:
    return x.view(other.shape) if func is Tensor.view_as else x.reshape(other.shape)


def _place_in(shape: Sequence[int], x: Spread) -> tuple[Layout, int] | None:
    """The layout and the spread axis of x under this `shape`, unless that cuts through its rows."""
    rows = x.rows
    before, after = prod(x.whole_shape[: x.axis]), prod(x.whole_shape[x.axis + 1 :])
    if isinstance(rows, Merged):
        before, after, rows = before * rows.outer, after * rows.inner, rows.base
    around = [(prod(shape[:axis]), prod(shape[axis + 1 :])) for axis in range(len(shape))]
    for axis, size in enumerate(shape):
        if size == rows.total and around[axis] == (before, after):
            return rows, axis
    for axis, (left, right) in enumerate(around):
        if left * right * before * after and before % left == after % right == 0:
            return _merged(rows, before // left, after // right), axis
    return None


def _merged(rows: Layout, outer: int, inner: int) -> Layout:
    if (outer, inner) not in rows.merged:
        rows.merged[outer, inner] = Merged(rows, outer, inner)
    return rows.merged[outer, inner]


def _local_shape(shape: Sequence[int], rows: Layout, axis: int) -> list[int]:
    return [*shape[:axis], rows.count, *shape[axis + 1 :]]
