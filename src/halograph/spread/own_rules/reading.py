"""What own rows say of themselves, and their numbers leaving torch."""

from typing import Any

import torch
from torch import Tensor

from halograph.sharded.tensor_cache import note_shared
from halograph.spread.layout import Layout
from halograph.spread.own_numbers import own_numbers
from halograph.spread.own_rows import OwnRows
from halograph.spread.own_rules.call import Call, own_rule
from halograph.spread.rules.reading import getters
from halograph.spread.tensor import named


@own_rule(
    *getters("shape ndim dtype device layout requires_grad is_leaf grad_fn _version _base"),
    *named("size dim numel stride __len__ __hash__ is_floating_point is_contiguous equal allclose"),
    *named("new_zeros new_ones new_full new_empty new_tensor", Tensor),
    *named("zeros ones full empty rand randn randint randperm arange", torch),
    # An optimizer's lists hold tensors of any rows, or of none.
    *(getattr(torch, name) for name in dir(torch) if name.startswith(("_foreach_", "_fused_"))),
    Tensor.grad.__set__,  # type: ignore[union-attr]
    Tensor.data.__set__,  # type: ignore[attr-defined]
)
def untagged(call: Call) -> Any:
    return call.function(*call.args, **call.kwargs)


@own_rule(*named("item tolist __float__ __format__ numpy __array__", Tensor))
def numbers(call: Call) -> Any:
    x = call.args[0]
    if call.partials and x.kind == "share":
        x.refuse("a mean")
    result = call.function(x.local, *call.args[1:], **call.kwargs)
    if call.name in ("numpy", "array") and x.is_cpu:
        note_shared(x.local, result)
    if call.own and isinstance(x.rows, Layout):
        x.rows.nodes.was_read = True
    return own_numbers(result) if call.partials else result


@own_rule(*getters("data"))
def data(call: Call) -> Any:
    """Constant rows share their version with it, so that what was kept of them expires."""
    x = call.args[0]
    result = x.local.data if x.requires_grad else x.local.detach()
    return call.as_rows(result, x.rows, x.axis) if isinstance(x, OwnRows) else result
