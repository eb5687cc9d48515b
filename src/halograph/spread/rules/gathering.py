"""The rule for any function: plain torch on whole copies, on every worker."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from halograph.spread.tensor import Function, Spread, any_function, rule, spread_in


@rule(any_function)
def on_whole_copies(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Collective: plain torch on whole copies. What it changes in them is written back."""
    given, name = spread_in(args, kwargs), getattr(func, "__name__", str(func))
    needs_grad = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(needs_grad):
        copies = {id(x): x.whole(name) for x in given}  # These count their changes.
    versions = {key: copy._version for key, copy in copies.items()}
    args, kwargs = tree_map_only(Spread, lambda x: copies[id(x)], (args, kwargs))
    result = func(*args, **kwargs)
    for x in given:
        copy = copies[id(x)]
        if copy._version != versions[id(x)]:
            own = x.rows.rows.scatter(copy.movedim(x.axis, 0)).movedim(0, x.axis)
            x.local.copy_(own)
        if result is copy:
            result = x
    return result
