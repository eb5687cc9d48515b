"""How a shard or a matrix hands out its rows, and takes rows back."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.sharded.model_call import current_call
from halograph.sharded.rows import Rows
from halograph.sharded.tensor_cache import note_shared
from halograph.spread.layout import Layout
from halograph.spread.operands import local_rows
from halograph.spread.own_numbers import NumRows
from halograph.spread.own_rows import OwnRows, Partial, own_rows, tag, whole_face
from halograph.spread.own_rules.call import check_same_placement
from halograph.spread.tensor import Function, Spread, rule


class OwnFace:
    """Several workers get `OwnRows`. The only worker gets spread tensors, in the user's order: a
    whole tensor and one that it made for its own rows are as long, and so must mean the same."""

    def __init__(self, layout: Layout, rows: Callable[[], Rows]) -> None:
        """`rows()` are those of the `layout`, and name them in errors."""
        self.layout, self._rows = layout, rows
        layout.of_shard = True
        layout.gathers.has_warned |= group.num_workers() == 1  # It expects to hold all rows.

    @property
    def rows(self) -> Rows:
        return self._rows()

    def issue(self, local: Tensor) -> Tensor:
        if group.num_workers() == 1:
            return Spread(local, self.layout)
        return shown(own_rows(local, self.layout))

    def length(self) -> int:
        if group.num_workers() == 1 or current_call() is not None:
            return self.layout.total
        count = NumRows(self.layout.count)
        count.total = self.layout.total
        return count

    def scatter(self, whole: Tensor | np.ndarray) -> Tensor:
        if isinstance(whole, Spread) and whole.shape[:1] == (self.layout.total,):
            return self.issue(local_rows(whole, self.layout).clone())
        if isinstance(whole, OwnRows):
            raise HalographError("scatter takes a whole tensor, but got one worker's rows.")
        return self.issue(self.rows.scatter(whole))

    def gather(self, rows: Tensor) -> Tensor:
        return self.rows.gather(self.take(rows, "gather"))

    def take(self, x: Tensor, taker: str) -> Tensor:
        """Collective: these rows of x as a plain tensor, whichever face it has."""
        if isinstance(x, OwnRows) and isinstance(x.rows, Layout) and x.rows.of_shard:
            x = x.whole_face()
            if x.shape[:1] != (self.layout.total,):
                raise HalographError(
                    f"{taker} takes this worker's part of {self.layout.total:,} rows, but got "
                    f"its part of a tensor of shape {list(x.shape)}."
                )
        if isinstance(x, Tensor) and self._is_whole(x):
            return local_rows(x, self.layout)
        self._check(x, taker)
        return x.local if isinstance(x, OwnRows) else x

    def keep(self, x: Tensor, taker: str) -> Tensor:
        """x itself where it can be, tagged, so that an optimizer that holds it still does."""
        if isinstance(x, Spread) and self._is_whole(x):
            if group.num_workers() == 1 and (x.requires_grad or x.rows is self.layout):
                return x
            local = local_rows(x, self.layout)
            return self.issue(local) if group.num_workers() == 1 else own_rows(local, self.layout)
        self._check(x, taker)
        if group.num_workers() == 1:
            return x
        if isinstance(x, OwnRows):
            check_same_placement(self.layout, x.rows, taker)
        return tag(x, self.layout)

    def _is_whole(self, x: Tensor) -> bool:
        may_be = isinstance(x, Spread) or group.num_workers() == 1 or current_call() is not None
        return may_be and not isinstance(x, OwnRows) and x.shape[:1] == (self.layout.total,)

    def _check(self, x: Tensor, taker: str) -> None:
        if isinstance(x, Partial):
            x.refuse(taker)
        with torch._C.DisableTorchFunctionSubclass():
            self.rows.check(x, taker)


@rule(Tensor.numpy, first=True)
def numpy(func: Function, x: Spread, *, force: bool = False) -> Any:
    """The only worker may change its rows through NumPy, so they take the user's order for good."""
    if group.num_workers() > 1 or not x.rows.of_shard or not x.is_cpu or x.requires_grad:
        return NotImplemented
    if x.rows is not x.rows.even(x.rows.total):
        if x.local._base is not None or _holders(x.local) > _holders(torch.empty(1, device="cpu")):
            return NotImplemented  # Its aliases would not follow.
        in_order = x.rows.even(x.rows.total)
        in_order.of_shard = True
        x.become(local_rows(x, in_order, x.axis).contiguous(), in_order, x.axis)
    array = x.local.numpy()
    note_shared(x.local, array)
    return array


def _holders(tensor: Tensor) -> int:
    memory = tensor.untyped_storage()
    return torch._C._storage_Use_Count(memory._cdata)


def shown(x: Tensor) -> Tensor:
    """A model that reads a shard gets whole tensors."""
    return x if current_call() is None else whole_face(x)


def beside_ids(rows: Tensor, ids: object) -> Tensor:
    """`rows` [*ids.shape, ...], which this worker looked up by its own `ids`, with their tags."""
    if isinstance(ids, Spread):
        return Spread(rows, ids.rows, ids.axis)
    return shown(own_rows(rows, ids.rows, ids.axis)) if isinstance(ids, OwnRows) else rows


def own_ids(ids: object) -> Tensor:
    """This worker's part of spread ids, and all of any others."""
    return ids.local if isinstance(ids, Spread | OwnRows) else torch.as_tensor(ids)
