"""Plain tensors that differ between workers, as a table gives for each one's own ids.

Nothing marks them, so only the norms ask, and cover the rows of all workers if they do.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.spread.own_rows import Later
from halograph.spread.tensor import Spread


def is_plain(value: object) -> bool:
    is_tensor = type(value) in (Tensor, torch.nn.Parameter)
    return is_tensor and value.dim() > 0 and value.layout == torch.strided  # type: ignore[attr-defined]


def as_own_rows(x: Any) -> Spread | None:
    """Collective: such an x [rows, ...] as the workers' rows in turn. None for anything else."""
    if group.num_workers() == 1 or not is_plain(x) or current_worker().group.in_lockstep:
        return None
    figures = group.all_gather([len(x), float(x.detach().sum(dtype=torch.float64))])
    return None if (figures == figures[:, :1]).all() else Spread(x, Later(len(x)).layout)


class JoinedBatchNorm(TorchFunctionMode):
    """For `F.batch_norm`, which has no module that could ask."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and kwargs["training"] and (x := as_own_rows(args[0])) is not None:
            return func(x, *args[1:], **kwargs).local
        return func(*args, **(kwargs or {}))
