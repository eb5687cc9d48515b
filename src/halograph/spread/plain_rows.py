"""Plain tensors and numbers that differ between workers, as a table's rows for their own ids do.

Nothing marks such tensors, so only the norms ask, and cover the rows of all workers if they do.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.spread.operands import local_rows
from halograph.spread.own_numbers import NumSeeds
from halograph.spread.own_rows import Later
from halograph.spread.tensor import Spread, named

_CUTTING = frozenset(named("narrow"))  # And slices, which hide their bounds from `AllSeeds`.


def is_plain(value: object) -> bool:
    is_tensor = type(value) in (Tensor, torch.nn.Parameter)
    return is_tensor and value.dim() > 0 and value.layout == torch.strided  # type: ignore[attr-defined]


def as_own_rows(x: Any) -> Spread | None:
    """Collective: such an x [rows, ...] as the workers' rows in turn. None for anything else."""
    if group.num_workers() == 1 or not is_plain(x) or current_worker().group.in_lockstep:
        return None
    figures = group.all_gather([len(x), float(x.detach().sum(dtype=torch.float64))])
    return None if (figures == figures[:, :1]).all() else Spread(x, Later(len(x)).layout)


class AllSeeds(TorchFunctionMode):
    """Collective. `x[:n]` has the seeds of all workers, so `.view(n, -1)` and `/ n` need theirs."""

    def __init__(self, own: NumSeeds) -> None:
        super().__init__()
        self._own, self._total = own, int(group.all_gather([own]).sum())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _CUTTING and any(x is self._own for x in tree_leaves((args, kwargs))):
            args, kwargs = tree_map(lambda x: self._total if x is self._own else x, (args, kwargs))
        return func(*args, **(kwargs or {}))


class JoinedBatchNorm(TorchFunctionMode):
    """For `F.batch_norm`, which has no module that could ask."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and kwargs["training"] and (x := as_own_rows(args[0])) is not None:
            return local_rows(func(x, *args[1:], **kwargs), x.rows)
        return func(*args, **(kwargs or {}))
