"""`x[key]` and `x[key] = value`, and the functions that select by a mask or by plain ids."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from halograph.spread import selections
from halograph.spread.layout import Layout
from halograph.spread.operands import broadcast, local_rows, shared
from halograph.spread.rules.look_ups import look_up
from halograph.spread.rules.scatters import put
from halograph.spread.rules.slicing import one_row, some_rows
from halograph.spread.subscripts import ALL, Item, Subscript, is_mask, key_of, parse, width
from halograph.spread.tensor import Function, Spread, named, rule


class _Own(NamedTuple):
    """This worker's share of `x[key]` is `local[key_of(indices)]`: its `rows`, along `axis`."""

    local: Tensor
    indices: dict[int, Tensor]
    rows: Layout
    axis: int


@rule(Tensor.__getitem__)
def get_item(func: Function, x: Tensor, key: Any) -> Any:
    if not (subscript := parse(x, key)):
        return NotImplemented
    view, indices, rows = subscript
    if rows != ALL:
        part, rest = _sliced(subscript)
        return part[rest] if rest else part
    if not indices:
        return view
    if not view.numel() and _is_beyond_the_rows(subscript):
        return NotImplemented  # torch checks no ids where the rows have no numbers.
    if ids := _ids_to_look_up(subscript):
        return look_up(view, *ids)
    if not (own := _own_share(subscript)):
        return NotImplemented
    (dim, first), *others = own.indices.items()
    if not others and isinstance(view, Spread) and dim == view.axis:
        return Spread(own.local.index_select(dim, first), own.rows, own.axis)  # It is faster.
    return Spread(own.local[key_of(own.indices)], own.rows, own.axis)


@rule(Tensor.__setitem__)
def set_item(func: Function, x: Tensor, key: Any, value: Any) -> Any:
    if not (subscript := parse(x, key)):
        return NotImplemented
    view, indices, rows = subscript
    if rows != ALL:
        part, rest = _sliced(subscript)
        part[rest] = value
        return None
    if ids := _ids_to_look_up(subscript):
        return NotImplemented if put(view, *ids, value) is NotImplemented else None
    if not isinstance(view, Spread):
        return NotImplemented  # Every worker's copy must change.
    if _is_fill_by_mask(subscript, value):  # It needs no count of the rows.
        ((dim, mask),) = indices.items()
        own_mask = local_rows(mask, view.rows, view.axis - dim).to(view.device)
        view.local[key_of({dim: own_mask})] = shared(value)
        return None
    own = _own_share(subscript) if indices else _Own(view.local, {}, view.rows, view.axis)
    if own is None:
        return NotImplemented
    ndim = view.dim() - len(subscript.axes) + _new_axes(own.indices)
    if (own_value := _own_value(value, own.rows, own.axis - ndim)) is NotImplemented:
        return NotImplemented
    own.local[key_of(own.indices)] = own_value
    return None


@rule(*named("index_select"))
def index_select(func: Function, input: Tensor, dim: int, index: Tensor) -> Any:
    if not isinstance(input, Spread) or dim not in (input.axis, input.axis - input.dim()):
        return NotImplemented
    if isinstance(index, Spread) or is_mask(index) or index.dim() > 1 or (index < 0).any():
        return NotImplemented
    return get_item(func, input, key_of({input.axis: index if index.dim() else index[None]}))


@rule(*named("masked_select"))
def masked_select(func: Function, input: Tensor, mask: Tensor) -> Any:
    if not is_mask(mask):
        return NotImplemented
    shape = torch.broadcast_shapes(input.shape, mask.shape)
    input, mask = (x if x.shape == shape else x.expand(shape) for x in (input, mask))
    return get_item(func, input, mask)


@rule(*named("nonzero argwhere"))
def nonzero(func: Function, input: Spread, *, as_tuple: bool = False) -> Any:
    mask = input if is_mask(input) else input.like(input.local != 0)
    rows, places = selections.by_mask(mask.rows, mask, mask.axis)
    positions = torch.stack(selections.positions(mask.rows, places, mask.axis), 1).to(input.device)
    if as_tuple:
        return tuple(Spread(column, rows) for column in positions.unbind(1))
    return Spread(positions, rows)


@rule(torch.where)
def where(func: Function, condition: Spread) -> Any:
    return nonzero(func, condition, as_tuple=True)


def _sliced(subscript: Subscript) -> tuple[Tensor, tuple[Item, ...]]:
    """The view for the integer or the slice along the spread axis, and the rest of the key."""
    view, indices, rows = subscript
    assert isinstance(view, Spread)
    if isinstance(rows, slice):
        return some_rows(view, rows), key_of(indices)
    return one_row(view, rows), key_of({dim - (dim > view.axis): x for dim, x in indices.items()})


def _is_beyond_the_rows(subscript: Subscript) -> bool:
    view, indices, _ = subscript
    if not isinstance(view, Spread) or (ids := indices.get(view.axis)) is None or is_mask(ids):
        return False
    return bool(((ids < -view.rows.total) | (ids >= view.rows.total)).any())


def _ids_to_look_up(subscript: Subscript) -> tuple[int, Spread] | None:
    """The axis and the ids, if they are the only index, and rows must travel to meet them."""
    view, indices, _ = subscript
    if len(indices) != 1:
        return None
    ((dim, ids),) = indices.items()
    if is_mask(ids):
        return None
    if isinstance(ids, Spread):
        return dim, ids
    if isinstance(view, Spread) and dim == view.axis and ids.dim() > 1:
        return dim, selections.spread_ids(view.rows, ids)
    return None


def _own_share(subscript: Subscript) -> _Own | None:
    """Collective. None if some rows would have to leave their holders."""
    view, indices, _ = subscript
    if not isinstance(view, Spread):
        return _of_plain(subscript)
    others = {dim: x for dim, x in indices.items() if not dim <= view.axis < dim + width(x)}
    for index in others.values():
        if not isinstance(index, Spread):
            selections.require_same(index)
    if not all(_is_within(index, view.size(dim)) for dim, index in others.items()):
        return None
    if len(others) == len(indices):
        if any(isinstance(index, Spread) for index in indices.values()):
            return None
        axis = view.axis - sum(dim < view.axis for dim in subscript.axes)
        if subscript.front <= view.axis:
            axis += _new_axes(indices)
        return _Own(view.local, indices, view.rows, axis)
    ((dim, index),) = [(dim, index) for dim, index in indices.items() if dim not in others]
    if any(is_mask(other) or other.dim() > 1 for other in others.values()):
        return None
    if is_mask(index):
        rows, places = selections.by_mask(view.rows, index, view.axis - dim)
    elif index.dim() == 1 and not isinstance(index, Spread):
        rows, places = selections.by_ids(view.rows, index)
    else:
        return None
    own = {dim + n: each.to(view.device) for n, each in enumerate(places)}
    own |= {dim: _own_value(other, rows, -1) for dim, other in others.items()}
    if any(each is NotImplemented for each in own.values()):
        return None
    return _Own(view.local, own, rows, subscript.front)


def _of_plain(subscript: Subscript) -> _Own | None:
    """For `plain[spread_mask]` and `plain[spread_ids, other_ids]`."""
    view, indices, _ = subscript
    for dim, mask in indices.items():
        if is_mask(mask):
            if not isinstance(mask, Spread):
                return None
            axis = dim + mask.axis
            spread = Spread(local_rows(view, mask.rows, axis), mask.rows, axis)
            return _own_share(Subscript(spread, indices, ALL))
    if not (ids := broadcast(list(indices.values()))):
        return None
    axis = subscript.front + _new_axes(indices) + ids.from_end
    return _Own(shared(view), dict(zip(indices, ids.operands, strict=True)), ids.rows, axis)


def _own_value(value: Any, rows: Layout, from_end: int) -> Any:
    """This worker's share of what broadcasts against `rows` at that axis, or `NotImplemented`."""
    if not isinstance(value, Tensor):
        return value
    size = value.size(from_end) if value.dim() >= -from_end else None
    if size == rows.total:
        return local_rows(value, rows, value.dim() + from_end)
    return shared(value) if size in (None, 1) and not isinstance(value, Spread) else NotImplemented


def _is_fill_by_mask(subscript: Subscript, value: Any) -> bool:
    view, indices, _ = subscript
    is_number = not isinstance(value, Tensor) or value.dim() == 0
    by_mask = [isinstance(x, Spread) and is_mask(x) for x in indices.values()] == [True]
    return is_number and by_mask and isinstance(view, Spread) and view.axis in subscript.axes


def _is_within(index: Tensor, size: int) -> bool:
    """A worker without rows would not notice a plain id that is out of bounds."""
    if isinstance(index, Spread) or is_mask(index):
        return True
    return not ((index < -size) | (index >= size)).any()


def _new_axes(indices: dict[int, Tensor]) -> int:
    """How many axes they give the result."""
    return max((1 if is_mask(index) else index.dim() for index in indices.values()), default=0)
