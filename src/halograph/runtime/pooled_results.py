"""Having torch's own operations write into pooled buffers, which a budget can put on disk."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from halograph.runtime import buffers
from halograph.runtime.context import current_runtime

aten = torch.ops.aten

# Their `out=` forms make a whole result first, or they have none. Their steps have real ones.
_IN_STEPS = {
    aten.native_layer_norm.default,
    aten.native_layer_norm_backward.default,
    aten.native_batch_norm_backward.default,
}
# Each is a new tensor, and then one change to it.
_FILLS = {
    **dict.fromkeys([aten.empty_like.default, aten.new_empty.default], lambda out, _: out),
    **dict.fromkeys([aten.zeros_like.default, aten.new_zeros.default], lambda out, _: out.zero_()),
    **dict.fromkeys([aten.clone.default, aten._to_copy.default], Tensor.copy_),
    aten.relu.default: lambda out, x: torch.clamp_min(x, 0, out=out),
}
# These may make a large result from small inputs.
_GROWING = {aten.new_empty.default, aten.new_zeros.default, aten.index_select.default}
_OUT_OF_ORDER = {aten.index_select.default, aten.index_add.default, aten.scatter_add.default}


class PooledResults(TorchDispatchMode):
    """Works below autograd, and so in both passes."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A subclass of tensors would take each operation here for a call of the user's.
        with torch._C.DisableTorchFunctionSubclass():
            return self._run(func, args, kwargs or {})

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        form = _with_out(func)
        known = func in _IN_STEPS or func in _FILLS or form is not None
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)] if known else []
        may_be_large = any(map(_is_large, tensors)) or func in _GROWING
        if not (may_be_large and all(map(_is_plain, tensors))):
            return func(*args, **kwargs)
        if func in _IN_STEPS:
            with self:
                return decomposition_table[func](*args, **kwargs)
        results = _results(func, args, kwargs)
        if not (any(map(_is_large, results)) and all(r.is_contiguous() for r in results)):
            return func(*args, **kwargs)
        outs = [buffers.empty(r.shape, r.dtype, tensors[0].device) for r in results]
        if func in _FILLS:
            return _FILLS[func](outs[0], args[0])
        if func in _OUT_OF_ORDER and args[0].nbytes <= current_runtime().budget.room():
            current_runtime().budget.make_room(args[0].nbytes, "indexing")
        assert form is not None
        with_out, names = form
        return with_out(*args, **kwargs, **dict(zip(names, outs, strict=True)))


def _is_plain(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter)
    return plain and tensor.is_cpu and tensor.layout == torch.strided


def _is_large(tensor: Tensor) -> bool:
    return tensor.nbytes >= buffers.LEAST_BYTES


def _results(func: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The results' shapes, types and strides, or none if only the numbers can tell."""
    if kwargs.get("pin_memory") or torch.device(kwargs.get("device") or "cpu").type != "cpu":
        return []
    kwargs = kwargs | {"device": "meta"} if "device" in kwargs else kwargs
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    try:
        results = tree_leaves(func(*args, **kwargs))
    except Exception:  # If the call is at fault, the real one will say so.
        return []
    return results if all(isinstance(result, Tensor) for result in results) else []


@cache
def _with_out(func: OpOverload) -> tuple[OpOverload, list[str]] | None:
    """The form of `func` that takes its results as arguments, and their names. Or None."""
    if func._schema.is_mutable or func.is_view:
        return None
    inputs = [(argument.name, str(argument.type)) for argument in func._schema.arguments]
    for name in func.overloadpacket.overloads():
        other = getattr(func.overloadpacket, name)
        arguments = other._schema.arguments
        outs = [a.name for a in arguments if a.is_out and str(a.type) == "Tensor"]
        same = inputs == [(a.name, str(a.type)) for a in arguments if not a.is_out]
        # torch generates the forms that only copy a finished result.
        if outs and same and torch.Tag.generated not in other.tags:
            return other, outs
    return None
