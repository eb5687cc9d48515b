"""Functions along an axis, which may be that of the rows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.cluster import group
from halograph.spread.own_rows import OwnRows, is_of_shard, is_ordered, refuse, tag
from halograph.spread.own_rules.call import Call, loose, own_rule, with_values_of
from halograph.spread.own_rules.shapes import by_row
from halograph.spread.tensor import named

_SUMS = named("sum nansum count_nonzero")
_MEANS = named("mean nanmean std var std_mean var_mean")
_OTHERS = named("max min amax amin aminmax argmax argmin all any prod logsumexp median mode")
_AFTER_ONE = [*named("norm quantile kthvalue"), torch.linalg.norm, torch.linalg.vector_norm]
_MIXING = named("softmax log_softmax cumsum cumprod cummax cummin logcumsumexp", torch, Tensor, F)

# For the functions that give other rows: the place of their `dim`, and its default.
_REARRANGING = {
    **dict.fromkeys(named("cat concat concatenate vstack flip narrow"), (1, 0)),
    **dict.fromkeys(named("split chunk tensor_split split_with_sizes"), (2, 0)),
    **dict.fromkeys(named("roll repeat_interleave"), (2, None)),
    **dict.fromkeys(named("sort argsort"), (1, -1)),
    **dict.fromkeys(named("topk"), (2, -1)),
}


def _axes(call: Call, x: Tensor, position: int, default: int | None = None) -> list[int]:
    given = call.argument(position, "dim", "dims", "axis", default=default)
    if given is None or isinstance(given, bool) or given in ((), []):  # As in `std(False)`.
        return list(range(x.dim()))
    return [axis % x.dim() for axis in (given if isinstance(given, tuple | list) else [given])]


@own_rule(*_SUMS, *_MEANS, *_OTHERS, *_AFTER_ONE, *named("select unbind"))
def reduce(call: Call) -> Any:
    x, picks = call.argument(0, "input"), call.name in ("select", "unbind")
    if not isinstance(x, OwnRows) or len(call.own) > 1 or _has_other(call):
        return by_row(call)
    axes = _axes(call, x, 2 if call.function in _AFTER_ONE else 1, 0 if picks else None)
    if x.axis in axes and call.function in _MEANS:
        _refuse_on_several(call, "Take hg.mean() of one value per row")
    result = call.run()
    if x.axis in axes:
        kind: Any = "sum" if call.function in _SUMS else "other"
        return result if picks else call.as_partial(result, kind)
    for out in call.new_tensors(result):
        tag(out, x.rows, x.axis - sum(axis < x.axis for axis in axes if out.dim() < x.dim()))
    return with_values_of(result, x) if picks else result


def _has_other(call: Call) -> bool:
    """As in `max(x, other)`."""
    return call.name in ("max", "min") and len(call.tensors) > 1


@own_rule(*_MIXING, F.normalize)
def mix(call: Call) -> Any:
    x = call.argument(0, "input")
    if isinstance(x, OwnRows) and x.axis in _axes(call, x, 1, 1):
        _refuse_on_several(call, "Compute it within the parallelized model")
    return by_row(call)


@own_rule(F.batch_norm)
def batch_norm(call: Call) -> Any:
    if call.own and call.argument(5, "training"):
        _refuse_on_several(call, "Pass the norm through hg.parallelize()")
    return by_row(call)


@own_rule(F.scaled_dot_product_attention)
def attention(call: Call) -> Any:
    if any(x.axis == x.dim() - 2 for x in call.own):
        _refuse_on_several(call, "Compute it within the parallelized model")
    return by_row(call)


@own_rule(*_REARRANGING)
def rearrange(call: Call) -> Any:
    if not call.own:
        return by_row(call)
    x = call.own[0]
    axes = _axes(call, x, *_REARRANGING[call.function])
    if x.axis not in axes:
        rows = call.common_rows()
        result = call.as_rows(call.run(), rows, x.axis)
    elif call.name == "topk":
        return call.as_partial(call.run())
    else:
        result = call.run()
        for out in call.new_tensors(result):
            axis = min(x.axis, out.dim() - 1)
            tag(out, new := loose(out.size(axis), x.rows), axis)
            new.is_collected = _are_collected(call.own)
    if call.name not in ("sort", "argsort", "topk"):
        return with_values_of(result, max(call.own, key=lambda x: type(x) is not OwnRows))
    if x.axis in axes:
        places = result if call.name == "argsort" else result.indices
        places.points_to = x.rows
    return result


def _are_collected(parts: list[OwnRows]) -> bool:
    """A model that cuts out its own seeds gives ordered rows, but each of another batch."""
    of_batches = {x.rows.nodes for x in parts if not is_of_shard(x.rows)}
    return len(of_batches) > 1 or (len(parts) > 1 and not any(is_ordered(x.rows) for x in parts))


def _refuse_on_several(call: Call, remedy: str) -> None:
    if group.num_workers() > 1:
        refuse(f"`{call.name}` would cover only this worker's rows.", remedy)
