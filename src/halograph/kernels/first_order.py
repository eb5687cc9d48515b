"""A guard for backward passes that autograd cannot differentiate again."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from halograph.base.errors import HalographError


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """torch's `once_differentiable` stays silent if the incoming gradient is a constant."""

    @wraps(backward)
    def guarded(*args: Any) -> Any:
        if torch.is_grad_enabled():
            raise HalographError(
                "Halograph's kernels have first derivatives only. Leave out create_graph=True, or "
                "call hg.unparallelize on the graph layers, which then run PyG's own code."
            )
        return backward(*args)

    return guarded
