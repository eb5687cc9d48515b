"""Selecting own rows, looking other rows up by them, and scattering them."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.cluster import group
from halograph.spread.layout import Layout
from halograph.spread.own_rows import (
    Held,
    Later,
    OwnEdges,
    OwnRows,
    Partial,
    is_collected,
    is_of_shard,
    is_ordered,
    layout_of,
    refuse,
    tag,
)
from halograph.spread.own_rules.call import (
    Call,
    check_same_placement,
    loose,
    own_rule,
    with_values_of,
)
from halograph.spread.own_rules.shapes import by_row
from halograph.spread.selections import by_mask
from halograph.spread.tensor import Spread, named


class _Entry(NamedTuple):
    """One part of a subscript."""

    value: Any
    axes: range  # Those of the indexed tensor that it takes.
    place: int  # How many of the result's axes slices and None have made before it.


def _entries(x: Tensor, key: Any) -> list[_Entry]:
    parts = [_as_index(part) for part in (key if isinstance(key, tuple) else (key,))]
    rest = [slice(None)] * (x.dim() - sum(map(_width, parts)))
    gap = next((i for i, part in enumerate(parts) if part is Ellipsis), len(parts))
    entries, axis, place = [], 0, 0
    for part in [*parts[:gap], *rest, *parts[gap + 1 :]]:
        entries.append(_Entry(part, range(axis, axis + _width(part)), place))
        axis, place = axis + _width(part), place + (part is None or isinstance(part, slice))
    return entries


def _as_index(part: Any) -> Any:
    if isinstance(part, list | np.ndarray | range):
        return torch.tensor(np.array(part))
    return part


def _width(part: Any) -> int:
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    return part.dim() if _is_mask(part) else 1


def _is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8)


def _check_index(x: Tensor, axes: range, index: Any) -> None:
    """Refuse an index that would name other rows than it does in the whole graph."""
    if not isinstance(index, Tensor) or index.dim() == 0:
        return
    if isinstance(index, Partial):
        index.refuse("an index")
    if isinstance(index, OwnEdges) and index.points_to and is_of_shard(index.points_to):
        refuse(
            "The sources in a shard's edge_index include other workers' nodes, so look-ups, "
            "degrees and norms by them would be wrong outside the model.",
            "Compute them within the parallelized model",
        )
    if not isinstance(x, OwnRows) or x.axis not in axes:
        return
    if isinstance(index, OwnRows) and (meant := index.rows if _is_mask(index) else index.points_to):
        check_same_placement(x.rows, meant, "An index")
        return
    if is_collected(x.rows) and not _is_mask(index) and not _is_shuffle(index, x.rows.count):
        refuse(
            "Rows that were collected from batches are this worker's share alone, so an index of "
            "your node numbers would read the wrong ones.",
            "Run the model on an hg.Shard",
        )
    has_ids = isinstance(x.rows, Layout) and x.rows.of_shard
    if has_ids and not _is_mask(index) and not _is_shuffle(index, x.rows.count):
        refuse(
            "A shard's rows are this worker's alone, and not in your order, so an index of your "
            "node or edge numbers would read the wrong ones.",
            "Use a mask from shard.scatter(), its nonzero(), or shard.rows(z, n_id)",
        )


def _is_shuffle(index: Tensor, count: int) -> bool:
    """As `randperm(len(x))` and `arange(len(x))` are."""
    if isinstance(index, OwnRows) or index.numel() != count:
        return False
    return index.flatten().sort().values.equal(torch.arange(count, device=index.device))


def _kept(rows: Held, mask: Tensor, count: int) -> Later:
    """The `count` of these `rows` that `mask` [rows] keeps, in the order of the whole graph."""
    if mask.dim() != 1 or not is_ordered(rows):
        return loose(count, rows)
    make = partial(_selected, rows, mask.detach().to(torch.bool, copy=True))
    return Later(count, make, nodes=rows.nodes, ordered=True)


def _selected(rows: Held, key: Tensor | slice) -> Layout:
    """Collective."""
    layout = layout_of(rows)
    if isinstance(part := key, slice):
        if (cut := layout.of_own_slice(part)) is not None:
            return cut
        key = torch.zeros(rows.count, dtype=torch.bool, device=group.device())
        key[part] = True
    return by_mask(layout, Spread(key, layout)).rows


@own_rule(Tensor.__getitem__)
def get_item(call: Call) -> Any:
    x, entries = call.args[0], _entries(*call.args)
    for entry in entries:
        _check_index(x, entry.axes, entry.value)
    if isinstance(x, Partial):
        return by_row(call)
    result = call.run()
    indices = [e for e in entries if isinstance(e.value, Tensor) and e.value.dim()]
    # The indices' axes replace them if they stand together, and else come first.
    is_together = bool(indices) and indices[0].place == indices[-1].place
    first = indices[0].place if is_together else 0
    count = result.dim() - sum(e.value is None or isinstance(e.value, slice) for e in entries)
    on_rows = next((e for e in entries if isinstance(x, OwnRows) and x.axis in e.axes), None)
    if on_rows and isinstance(on_rows.value, slice):
        follows = indices and indices[-1].place <= on_rows.place
        axis = on_rows.place + (count if follows or not is_together else 0)
        rows = _sliced(x, on_rows.value, result.size(axis))
    elif chosen := next((e for e in indices if isinstance(e.value, OwnRows)), on_rows):
        index = chosen.value
        if not isinstance(index, Tensor) or index.dim() == 0:
            return result  # A single row.
        origin = index.rows if isinstance(index, OwnRows) else x.rows
        if _is_mask(index):
            axis = first + count - 1
            rows = _kept(origin, index, result.size(axis))
            if x.dtype == torch.int64 and x.dim() == 1 and _is_shuffle(x, origin.count):
                return tag(result, rows, axis, origin)  # As `arange(len(mask))[mask]`.
        elif isinstance(index, OwnRows):
            axis, rows = first + count - index.dim() + index.axis, origin
        else:
            axis = first + count - 1
            rows = loose(result.size(axis), origin)
    else:
        return result
    return with_values_of(call.as_rows(result, rows, axis), x)


def _sliced(x: OwnRows, part: slice, count: int) -> Held:
    if part == slice(None):
        return x.rows
    if not is_ordered(x.rows):
        return loose(count, x.rows)
    return Later(count, partial(_selected, x.rows, part), nodes=x.rows.nodes)


@own_rule(Tensor.__setitem__)
def set_item(call: Call) -> Any:
    x, key, value = call.args
    for entry in _entries(x, key):
        _check_index(x, entry.axes, entry.value)
    if isinstance(value, Partial) and call.own:
        value.refuse("an assignment to rows")
    return call.run()


@own_rule(*named("index_select gather"))
def select(call: Call) -> Any:
    x, dim, index = (call.argument(*each) for each in enumerate(("input", "dim", "index")))
    dim %= max(1, x.dim())
    _check_index(x, range(dim, dim + 1), index)
    if isinstance(x, Partial) or not call.own:
        return by_row(call)
    if isinstance(x, OwnRows) and x.axis != dim:
        return with_values_of(call.as_rows(call.run(), x.rows, x.axis), x)
    result = call.run()
    if isinstance(index, OwnRows):
        call.as_rows(result, index.rows, index.axis if call.name == "gather" else dim)
    else:
        call.as_rows(result, loose(result.size(dim), x.rows), dim)
    return with_values_of(result, x)


@own_rule(F.embedding)
def embedding(call: Call) -> Any:
    index, weight = call.argument(0, "input"), call.argument(1, "weight")
    _check_index(weight, range(1), index)
    if isinstance(index, OwnRows) and not call.partials:
        return call.as_rows(call.run(), index.rows, index.axis)
    return by_row(call)


@own_rule(*named("masked_select"))
def masked_select(call: Call) -> Any:
    if not call.own:
        return by_row(call)
    rows, result = call.common_rows(), call.run()
    kept = _kept(rows, call.argument(1, "mask"), len(result))
    kept = kept if call.args[0].dim() == 1 else loose(len(result), rows)
    return with_values_of(call.as_rows(result, kept, 0), call.args[0])


@own_rule(*named("nonzero argwhere"), torch.where)
def nonzero(call: Call) -> Any:
    x = call.argument(0, "input", "condition")
    if not isinstance(x, OwnRows) or (call.function is torch.where and len(call.args) > 1):
        return by_row(call)
    result = call.run()
    places = result[x.axis] if isinstance(result, tuple) else result
    call.as_rows(result, _kept(x.rows, x, len(places)), 0)
    if isinstance(result, tuple) or x.dim() == 1:
        places.points_to = x.rows
    return result


_SCATTERS = "scatter scatter_add scatter_reduce index_add index_copy index_fill index_reduce"


@own_rule(*named(_SCATTERS), *named(_SCATTERS.replace(" ", "_ ") + "_"))
def scatter(call: Call) -> Any:
    x, dim, index = (call.argument(*each) for each in enumerate(("input", "dim", "index")))
    dim %= max(1, x.dim())
    is_vector = call.name.startswith("index")
    along = [dim if is_vector and own is index else own.axis for own in call.own]
    _check_index(x, range(dim, dim + 1), index)
    if dim not in along:
        return by_row(call)
    if isinstance(index, OwnRows) and isinstance(index.points_to, Later):
        index.points_to.check_scatter(call.name)
    if isinstance(x, OwnRows):
        return call.as_rows(call.run(), x.rows, x.axis)
    return _summed_by(call, call.run(), dim, index)


@own_rule(*named("bincount"))
def bincount(call: Call) -> Any:
    index = call.argument(0, "input")
    _check_index(index.new_empty(0), range(1), index)
    return _summed_by(call, call.run(), 0, index)


def _summed_by(call: Call, result: Tensor, dim: int, index: Tensor) -> Tensor:
    """All edges into a node are with its owner, so a sum by their targets is whole."""
    rows = index.points_to if isinstance(index, OwnRows) else None
    if rows is None or result.size(dim) != rows.count:
        return call.as_partial(result)
    return tag(result, rows, dim) if type(result) is Tensor else result
