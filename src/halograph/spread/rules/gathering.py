"""The rule for any function: plain torch on whole copies, on every worker."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.spread.mirrors import RESHAPING, Mirror, map_tensors, tied
from halograph.spread.operands import local_rows
from halograph.spread.tensor import Function, Spread, gathered, named, rule, spread_in

# Their effect would be on the copy, which is gone after the call.
_OF_THE_OBJECT = frozenset(
    named(
        "detach_ requires_grad_ retain_grad register_hook register_post_accumulate_grad_hook "
        "storage untyped_storage"
    )
)


@rule(gathered)
def on_whole_copies(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Collective. What the call changes is written back, and a view that it gives stays one."""
    name = _name_of(func)
    is_setter = getattr(func, "__name__", "") in ("__set__", "__delete__")
    if func in _OF_THE_OBJECT or (is_setter and isinstance(args[0], Spread)):
        raise HalographError(
            f"`{name}` is not possible on a spread tensor, of which each worker holds some rows. "
            "Use copy_() to change its numbers, or numpy() for a whole copy of them."
        )
    given = spread_in(args, kwargs)
    mirrors = [Mirror(x, lambda x: x.whole(name), _scatter_into) for x in given]
    copies = {id(x): mirror.copy for x, mirror in zip(given, mirrors, strict=True)}
    strides = [copy.stride() for copy in copies.values()]
    args, kwargs = tree_map_only(Spread, lambda x: copies[id(x)], (args, kwargs))
    result = func(*args, **kwargs)

    for mirror, stride in zip(mirrors, strides, strict=True):
        if (mirror.copy.shape, mirror.copy.stride()) != (mirror.base.shape, stride):
            raise HalographError(
                f"`{name}` would change the shape of a spread tensor in place. Use the form that "
                "returns a new tensor: without the last underscore, or without out=."
            )
        _count_silent_change(mirror)
    for mirror in mirrors:
        mirror.write_back()
    if func in RESHAPING and not given[0].is_contiguous():
        return result
    originals = {id(copies[id(x)]): x for x in given}
    return tied(map_tensors(lambda x: originals.get(id(x), x), result), mirrors)


def _scatter_into(x: Spread, whole: Tensor) -> None:
    x.local.copy_(local_rows(whole, x.rows, x.axis))


@torch.no_grad()
def _count_silent_change(mirror: Mirror) -> None:
    """Collective. Batch norm's statistics, for one, change without a new version."""
    if mirror.has_changed or mirror.is_stale:
        return
    before = mirror.base.local
    after = local_rows(mirror.copy, mirror.base.rows, mirror.base.axis)
    is_same = torch.equal(before, after) or torch.allclose(before, after, 0, 0, equal_nan=True)
    if group.all_reduce_any(not is_same):
        torch.autograd.graph.increment_version(mirror.copy)


def _name_of(func: Function) -> str:
    """A property's getter and setter go by the property's name."""
    name = getattr(func, "__name__", str(func))
    is_accessor = name in ("__get__", "__set__", "__delete__")
    return getattr(func.__self__, "__name__", name) if is_accessor else name  # type: ignore[attr-defined]
