"""New tensors that take their type, and perhaps their rows, from a spread one."""

from typing import Any

from torch import Tensor

from halograph.spread.layout import Layout
from halograph.spread.rules.casts import of_its_kind
from halograph.spread.rules.shapes import listed
from halograph.spread.tensor import Function, Spread, named, rule


def trainable(x: Spread, requires_grad: bool) -> Tensor:
    """By its own method, which sees to it that the gradient is the whole graph's."""
    return x.requires_grad_() if requires_grad else x


@rule(*named("zeros_like ones_like empty_like full_like"))
def like(func: Function, input: Any, *args: Any, requires_grad: bool = False, **kwargs: Any) -> Any:
    if not isinstance(input, Spread):
        return NotImplemented
    return trainable(input.like(func(input.local, *args, **kwargs)), requires_grad)


@rule(Tensor.new_zeros, Tensor.new_ones, Tensor.new_empty)
def new(func: Function, x: Tensor, *sizes: Any, size: Any = None, **options: Any) -> Any:
    return _new(func, x, listed(sizes if size is None else (size,), {}), (), options)


@rule(Tensor.new_full)
def new_full(func: Function, x: Tensor, size: Any, fill_value: Any, **options: Any) -> Any:
    return _new(func, x, listed((size,), {}), (fill_value,), options)


def _new(
    func: Function, x: Tensor, shape: list[int], args: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    if not isinstance(x, Spread):
        return NotImplemented
    if not (place := _place_in(shape, x)):
        return func(of_its_kind(x), shape, *args, **options)
    rows, axis = place
    shape[axis], requires_grad = rows.count, options.pop("requires_grad", False)
    local = func(of_its_kind(x), shape, *args, **options)
    return trainable(Spread(local, rows, axis), requires_grad)


def _place_in(shape: list[int], x: Spread) -> tuple[Layout, int] | None:
    """Any answer gives the right numbers. A good one saves communication later."""
    for axis in sorted(range(len(shape)), key=lambda axis: axis != x.axis):
        sets = x.rows.nodes.node_sets if axis == x.axis else ()  # A width may be a set's size.
        for rows in (x.rows.nodes, x.rows, *sets):
            if shape[axis] == rows.total > 1:  # A single row is usually there to be broadcast.
                return rows.current if rows is rows.nodes else rows, axis
    return None


@rule(Tensor.new_tensor, Tensor.new)
def from_data(func: Function, x: Spread, *args: Any, **kwargs: Any) -> Tensor:
    return func(of_its_kind(x), *args, **kwargs)
