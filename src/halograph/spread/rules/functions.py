"""A `torch.autograd.Function`, which nothing is known about, gets whole tensors.

Its `apply` passes `__torch_function__` by, and would see a spread tensor as a constant. So this
module stands in for the `apply` that all such classes end in.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction
from torch.utils import checkpoint
from torch.utils._pytree import tree_map_only

from halograph.base.errors import HalographError
from halograph.spread.tensor import Function, Spread, rule, spread_in


def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
    """`kind.apply(...)`, as a function that rules can take."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Spread):
            return value.__torch_function__(apply, (type(value),), (kind, *args), kwargs)
    result = super(_SingleLevelFunction, kind).apply(*args, **kwargs)
    for value in result if isinstance(result, tuple) else (result,):
        if isinstance(value, Spread):
            _refuse_lost_gradient(kind, value)
    return result


def _refuse_lost_gradient(kind: type, result: Spread) -> None:
    with torch._C.DisableTorchFunctionSubclass():
        if result.requires_grad:
            raise HalographError(
                f"{kind.__name__} returned a spread tensor but was given none, so its gradient "
                "would be lost. Pass the spread tensors that it reads as arguments."
            )


@rule(apply)
def checkpointed(func: Function, kind: type, *args: Any) -> Any:
    """torch's other way to checkpoint gives the same gradients, and needs no gather."""
    if kind is getattr(checkpoint, "_NoopSaveInputs", None):  # Part of that in older torches.
        return super(_SingleLevelFunction, kind).apply(*args)  # type: ignore[misc]
    if kind is not checkpoint.CheckpointFunction:
        return NotImplemented
    run, preserve_rng_state, *inputs = args
    if not any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
        with torch.no_grad():
            checkpoint.check_backward_validity(inputs)
            return run(*inputs)
    with checkpoint.set_checkpoint_early_stop(False):  # Every worker makes all of its exchanges.
        return checkpoint.checkpoint(
            run, *inputs, use_reentrant=False, preserve_rng_state=preserve_rng_state
        )


@rule(apply)
def on_whole_tensors(func: Function, kind: type, *args: Any, **kwargs: Any) -> Any:
    """Collective. Its results are left as they are, since callers look for their `grad_fn`."""
    given, needs_grad = spread_in(args, kwargs), torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(needs_grad):
        copies = {id(x): x.whole(kind.__name__) for x in given}
    versions = {key: copy._version for key, copy in copies.items()}
    args, kwargs = tree_map_only(Spread, lambda x: copies[id(x)], (args, kwargs))
    result = func(kind, *args, **kwargs)
    for x in given:
        if (copy := copies[id(x)])._version != versions[id(x)]:
            x.copy_(copy)
    return result


_SingleLevelFunction.apply = classmethod(apply)  # type: ignore[attr-defined]
