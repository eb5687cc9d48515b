"""The spread tensor, and how a torch function finds its way on one.

A `Spread` has the whole tensor's shape, and holds only `local`: this worker's rows along one
`axis`. A function that has a rule stays spread, or ends in an all-reduce or a look-up. Any other
gathers its arguments and runs plain torch on every worker. So a rule must be sound, and may
decline whatever it does not know. A plain tensor beside a spread one is the same on all workers.

Autograd sees only the local tensors. A plain tensor gets its true gradient on every worker, and a
`local` gets `num_workers` times its own, as `cluster/gradients.py` explains.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from halograph.base.errors import HalographError
from halograph.spread.layout import Layout
from halograph.spread.own_numbers import is_divided, refuse_copies

Function = Callable[..., Any]  # Any of torch's.
Rule = TypeVar("Rule", bound=Function)

RULES: dict[Function, list[Function]] = defaultdict(list)


def rule(*functions: Function, first: bool = False) -> Callable[[Rule], Rule]:
    """Registers `rule(function, *args, **kwargs)` for these functions.

    It declines by returning `NotImplemented`, or by a signature that the call does not fit. It
    must decide by what all workers share, such as whole shapes, and never by its own rows.
    A special case of another rule goes `first`.
    """

    def register(implementation: Rule) -> Rule:
        for function in functions:
            RULES[function].insert(0 if first else len(RULES[function]), implementation)
        return implementation

    return register


def named(names: str, *owners: object) -> list[Function]:
    """The functions of these names that the `owners` have, by default `torch` and `Tensor`."""
    owners = owners or (torch, Tensor)
    if torch in owners:  # PyG wraps some of torch's, and calls the original.
        owners = (*owners, torch._C._VariableFunctions)
    found = (getattr(owner, name, None) for name in names.split() for owner in owners)
    return list(dict.fromkeys(function for function in found if callable(function)))


class Spread(Tensor):
    rows: Layout
    axis: int  # Never negative.
    whole_shape: torch.Size
    selected: Any = None  # Of a mask: what it last selected, and at which version.

    def __new__(cls, local: Tensor, rows: Layout, axis: int = 0) -> "Spread":
        if local.is_inference():  # Views and caches rely on versions, which it does not count.
            with torch.inference_mode(False):
                counting = torch.empty(0, dtype=local.dtype, device=local.device)
                local = counting.set_(local)  # type: ignore[call-overload]
        shape = list(local.shape)
        assert shape[axis] == rows.count
        shape[axis] = rows.total
        spread = Tensor._make_wrapper_subclass(  # Arguments by name would take a third longer.
            cls, shape, None, None, None, local.dtype, torch.strided, local.device
        )
        spread.local, spread.rows, spread.axis = local, rows, axis
        spread.whole_shape = torch.Size(shape)
        return spread

    def __init__(self, *_: object) -> None:
        pass

    @property
    def local(self) -> Tensor:
        if (local := self.__dict__.get("local")) is None:
            with torch.inference_mode(False):
                local = self.local = self.make_local()
        if arrays := self.rows.gathers.arrays:
            arrays.settle(local)
        return local

    @local.setter
    def local(self, local: Tensor) -> None:
        self.__dict__["local"] = local

    def make_local(self) -> Tensor:
        """For a subclass whose numbers are made when they are first needed."""
        raise NotImplementedError

    def like(self, local: Tensor, axis: int | None = None) -> "Spread":
        """Other numbers for the same rows."""
        return Spread(local, self.rows, self.axis if axis is None else axis)

    def become(self, local: Tensor, rows: Layout, axis: int) -> None:
        """Changes what this very object holds, whatever its shape and type were."""
        other = Spread(local, rows, axis)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            self.data = other
        vars(self).update(vars(other))

    def whole(self, operation: str, *, asked: bool = False) -> Tensor:
        """Collective and differentiable: a plain copy, on every worker."""
        size = self.whole_shape.numel() * self.local.element_size()
        self.rows.gathers.note(operation, size, asked=asked)
        local = self.local.movedim(self.axis, 0) if self.axis else self.local
        whole = self.rows.rows.gather(local)
        return whole.movedim(0, self.axis).contiguous() if self.axis else whole

    # These are asked so often that they pass `__torch_function__` by.
    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.whole_shape

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.whole_shape)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        with torch._C.DisableTorchFunction():
            return super().dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        with torch._C.DisableTorchFunction():
            return super().device

    def dim(self) -> int:
        return len(self.whole_shape)

    def size(self, dim: int | None = None) -> Any:  # type: ignore[override]
        return self.whole_shape if dim is None else self.whole_shape[dim]

    def numel(self) -> int:
        return self.whole_shape.numel()

    def __len__(self) -> int:
        if self.rows.has_copies and self.axis == 0 and is_divided(sys._getframe(1)):
            refuse_copies("The number of rows")
        return self.whole_shape[0]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(types) > 1 and any(hasattr(kind, "whole_face") for kind in types):
            return NotImplemented  # Own rows turn into spread tensors, and call again.
        kwargs = kwargs or {}
        for x in args:
            if isinstance(x, Spread) and x.rows.graph and x.rows.successor:
                x.rows.graph.note(x)
        result = by_rule(func, args, kwargs)
        return gathered(func, args, kwargs) if result is NotImplemented else result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Only for code that passes `__torch_function__` by, such as TorchScript's."""
        result = by_rule(func, args, kwargs or {})
        if result is not NotImplemented:
            return result
        if torch.is_grad_enabled() and any(x.local.requires_grad for x in spread_in(args, kwargs)):
            raise HalographError(
                f"Compiled code gave `{func}` a spread tensor that needs a gradient, which would "
                "be lost. Call the function without torch.jit."
            )
        if func.is_view:
            raise HalographError(
                f"Compiled code took a view of a spread tensor by `{func}`, and a write to it "
                "would be lost. Call the function without torch.jit."
            )
        return gathered(func, args, kwargs or {})


def by_rule(
    func: Function, args: tuple[Any, ...], kwargs: dict[str, Any], but: Function | None = None
) -> Any:
    """The result of the first rule, `but` that one, which takes the call, or `NotImplemented`."""
    if kwargs.get("out") is not None:
        return _into(func, args, **kwargs)
    for candidate in RULES.get(func, ()):
        try:
            result = NotImplemented if candidate is but else candidate(func, *args, **kwargs)
        except TypeError:
            if _fits(candidate, (func, *args), kwargs):
                raise
            continue
        if result is not NotImplemented:
            return result
    return NotImplemented


def _into(func: Function, args: tuple[Any, ...], /, out: Any, **kwargs: Any) -> Any:
    """A call with `out=`, as optimizers make them."""
    if torch.is_grad_enabled() or not isinstance(out, Spread) or not spread_in(args):
        return NotImplemented
    result = by_rule(func, args, kwargs)
    fits = isinstance(result, Spread) and (result.shape, result.dtype) == (out.shape, out.dtype)
    return out.copy_(result) if fits else NotImplemented


def _fits(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def spread_in(*trees: object) -> list[Spread]:
    """The distinct spread tensors among these arguments, in order."""
    return list({id(x): x for x in tree_leaves(trees) if isinstance(x, Spread)}.values())


def gathered(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Collective: plain torch on whole copies. `rules/gathering.py` registers how."""
    return RULES[gathered][0](func, args, kwargs)
