"""Functions that keep rows apart, and the axis that the rows end on."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from halograph.cluster import group
from halograph.spread.layout import Layout
from halograph.spread.own_numbers import OwnNumber, refuse_ratio
from halograph.spread.own_rows import OwnRows, refuse, tag
from halograph.spread.own_rules.call import Call, loose, own_rule, with_values_of
from halograph.spread.rules.losses import l1_weight
from halograph.spread.rules.reading import getters
from halograph.spread.tensor import named

_DIVISIONS = named("div div_ divide true_divide __truediv__ __itruediv__ __rtruediv__ __rdiv__")


@own_rule(None)
def by_row(call: Call) -> Any:
    """As under broadcasting. A result that lacks the rows has been made from them."""
    if call.function in _DIVISIONS and any(isinstance(x, OwnNumber) for x in call.args):
        refuse_ratio()
    if not call.own:
        return _of_partials(call)
    rows, x = call.common_rows(), max(call.own, key=Tensor.dim)
    reduction = (
        "none" if call.kwargs.get("reduce") is False else call.kwargs.get("reduction", "none")
    )
    if reduction not in ("none", "sum") and group.num_workers() > 1:
        refuse(
            f'`{call.name}` with reduction="{reduction}" would average over one worker\'s rows.',
            'Give hg.mean() its result with reduction="none". With class weights or ignore_index, '
            "also give it each row's `weight`",
        )
    result = call.run()
    for out in call.new_tensors(result):
        axis = x.axis + max(0, out.dim() - x.dim())
        if out.shape[axis : axis + 1] == (rows.count,):
            tag(out, rows, axis)
        else:
            call.as_partial(out, "sum" if reduction == "sum" else "other")
    return result


@own_rule(F.l1_loss)
def l1_loss(call: Call) -> Any:
    if (weight := l1_weight()) is not None:
        call = Call(call.function, call.args, call.kwargs | {"weight": weight})
    return by_row(call)


@own_rule(F.dropout, torch.rand_like, torch.randn_like)
def draw(call: Call) -> Any:
    """A shard's rows draw by their ids, which keeps the workers' generators in step."""
    x = call.args[0] if call.args else None
    if not (type(x) is OwnRows and isinstance(x.rows, Layout) and x.rows.of_shard):
        return by_row(call)
    whole = x.whole_face()
    with torch._C._EnableTorchFunction():
        drawn = call.function(whole, *call.args[1:], **call.kwargs)
    return x if drawn.local is whole.local else tag(drawn.local, x.rows, x.axis)


def _of_partials(call: Call) -> Any:
    divides = call.function in _DIVISIONS
    if divides and len(call.partials) > 1:
        call.partials[0].refuse("a ratio")
    is_share = divides or any(x.kind == "share" for x in call.partials)
    result = call.run()
    for changed in (
        x for x in call.partials if x is result and call.function.__name__.endswith("_")
    ):
        changed.kind = "share" if is_share else "other"
    return call.as_partial(result, "share" if is_share else "other")


@own_rule(*named("to type type_as cpu cuda long int clone detach contiguous pin_memory"))
def copy(call: Call) -> Any:
    x = call.argument(0, "input")
    if not isinstance(x, OwnRows):
        return call.run() if x not in set(call.partials) else _of_partials(call)
    return with_values_of(call.as_rows(call.run(), x.rows, x.axis), x)


@own_rule(*named("view reshape view_as reshape_as flatten unflatten ravel"))
def reshape(call: Call) -> Any:
    x = call.argument(0, "input")
    if not isinstance(x, OwnRows):
        return copy(call)
    result, before = call.run(), math.prod(x.shape[: x.axis])
    for axis, size in enumerate(result.shape):
        if size == x.rows.count and math.prod(result.shape[:axis]) == before:
            return with_values_of(call.as_rows(result, x.rows, axis), x)
    if result.dim():
        call.as_rows(result, loose(len(result), x.rows), 0)
    return with_values_of(result, x)


@own_rule(*named("expand expand_as broadcast_to repeat tile"), F.pad)
def repeat(call: Call) -> Any:
    x = call.argument(0, "input")
    if not isinstance(x, OwnRows):
        return by_row(call)
    result = call.run()
    axis = x.axis + result.dim() - x.dim()
    rows = x.rows if result.size(axis) == x.rows.count else loose(result.size(axis), x.rows)
    return with_values_of(call.as_rows(result, rows, axis), x)


@own_rule(*named("t transpose swapaxes swapdims permute movedim moveaxis unsqueeze squeeze"))
@own_rule(*getters("T mT"), *named("stack column_stack", torch), F.one_hot)
def move_axes(call: Call) -> Any:
    if not call.own:
        return _of_partials(call)
    rows, result = call.common_rows(), call.run()
    axes = [call.own[0].axis] if call.function is F.one_hot else _axes_of_rows(call)
    if len(axes) == 1 and result.shape[axes[0] : axes[0] + 1] == (rows.count,):
        call.as_rows(result, rows, axes[0])
    return with_values_of(result, call.own[0])


@own_rule(*named("matmul __matmul__ __rmatmul__ mm bmm mv dot inner outer addmm tensordot einsum"))
@own_rule(F.linear, torch.cdist, torch.sparse.mm, torch.spmm)  # type: ignore[attr-defined]
def product(call: Call) -> Any:
    if not call.own:
        return _of_partials(call)
    if group.num_workers() > 1 and any(x.layout != torch.strided for x in call.tensors):
        refuse(
            f"`{call.name}` with a sparse matrix would leave out other workers' rows.",
            "Multiply within the parallelized model, or by an hg.ShardedMatrix",
        )
    rows, result, axes = call.common_rows(), call.run(), _axes_of_rows(call)
    if len(axes) == 1:
        return call.as_rows(result, rows, axes[0])
    return call.as_partial(result, "other" if axes else "sum")


@torch.no_grad()
def _axes_of_rows(call: Call) -> list[int]:
    """The empty axes of the result for a worker without rows. Lengths may tie, but none is 0."""
    count = call.own[0].rows.count

    def result_for_none(plain_too: bool) -> Tensor:
        def emptied(x: Tensor) -> Tensor:
            shape = list(x.shape)
            if isinstance(x, OwnRows):
                shape[x.axis] = 0
            elif plain_too and count in shape:
                shape[shape.index(count)] = 0
            return torch.empty((), dtype=x.dtype).expand(shape)

        args, kwargs = tree_map_only(Tensor, emptied, (call.args, call.kwargs))
        return call.function(*args, **kwargs)

    try:
        result = result_for_none(plain_too=False)
    except RuntimeError:  # A plain operand has a row for each of them.
        result = result_for_none(plain_too=True)
    return [axis for axis, size in enumerate(result.shape) if size == 0]
