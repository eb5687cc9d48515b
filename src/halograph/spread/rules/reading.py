"""What a tensor says of itself, and its numbers leaving torch."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._tensor_str import PRINT_OPTS

from halograph.spread.mirrors import array_of
from halograph.spread.strides import outline
from halograph.spread.tensor import Function, Spread, named, rule


def getters(names: str) -> list[Function]:
    return [getattr(Tensor, name).__get__ for name in names.split()]


@rule(
    *getters("dtype device layout itemsize is_cpu is_cuda is_meta is_mps is_xpu is_xla is_nested"),
    *getters("is_sparse is_sparse_csr is_quantized is_mkldnn nbytes shape ndim"),
    *named("is_floating_point is_complex is_signed element_size get_device numel nelement"),
    *named("size dim ndimension dense_dim result_type is_conj is_neg __hash__ __array_wrap__"),
    torch._has_compatible_shallow_copy_type,  # `Module.to` asks.
)
def of_wrapper(func: Function, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


@rule(Tensor.stride, Tensor.is_contiguous, Tensor.dim_order, Tensor.__dir__)
def of_outline(func: Function, x: Spread, *args: Any, **kwargs: Any) -> Any:
    return func(outline(x), *args, **kwargs)


@rule(Tensor.data_ptr, Tensor.is_pinned, Tensor.is_shared, Tensor.record_stream)
def of_memory(func: Function, x: Spread, *args: Any, **kwargs: Any) -> Any:
    return func(x.local, *args, **kwargs)


@rule(*named("item is_nonzero __bool__ __int__ __float__ __complex__ __index__"))
def as_number(func: Function, x: Spread) -> Any:
    if x.whole_shape.numel() == 1:
        return func(x.whole(func.__name__, asked=True))
    return func(torch.empty((), dtype=x.dtype).expand(x.whole_shape))  # For torch's own error.


@rule(Tensor.tolist)
def tolist(func: Function, x: Spread) -> Any:
    return func(x.whole("tolist", asked=True))


@rule(Tensor.numpy)
def numpy(func: Function, x: Spread, *, force: bool = False) -> np.ndarray:
    return array_of(x, x.whole("numpy", asked=True), force=force)


@rule(Tensor.__array__)
def as_array(func: Function, x: Spread, dtype: Any = None) -> np.ndarray:
    return np.asarray(numpy(Tensor.numpy, x), dtype)


@rule(Tensor.__reduce_ex__)
def pickled(func: Function, x: Spread, protocol: int) -> Any:
    """As a plain tensor, which loads anywhere."""
    with torch.no_grad():
        whole = x.whole("saving", asked=True)
    return func(whole.detach().requires_grad_(x.local.requires_grad), protocol)


@rule(Tensor.__deepcopy__)
def deepcopy(func: Function, x: Spread, memo: dict[int, Any]) -> Tensor:
    result = x.like(copy.deepcopy(x.local, memo))
    if isinstance(x, torch.nn.Parameter):
        result._is_param = True  # type: ignore[attr-defined]
    return result.requires_grad_() if x.local.requires_grad else result


@rule(Tensor.__format__)
def formatted(func: Function, x: Spread, specification: str) -> str:
    return object.__format__(x, specification)


@rule(Tensor.__repr__)
def shown(func: Function, x: Spread, *, tensor_contents: None = None) -> str:
    with torch.no_grad():
        text = repr(_printed_rows(x).detach())
    if x.local.grad_fn is not None:
        suffix = f"grad_fn=<{type(x.local.grad_fn).__name__}>"
    elif x.local.requires_grad:
        suffix = "requires_grad=True"
    else:
        return text
    fits = len(text.rpartition("\n")[2]) + len(f", {suffix})") <= PRINT_OPTS.linewidth
    return text[:-1] + (", " if fits else ",\n" + " " * len("tensor(")) + suffix + ")"


def _printed_rows(x: Spread) -> Tensor:
    """Collective: a plain tensor that prints as x. Of a large one, torch shows only the ends."""
    total, ends = x.rows.total, PRINT_OPTS.edgeitems
    if x.whole_shape.numel() > PRINT_OPTS.threshold:
        enough = max(2 * ends, int(PRINT_OPTS.threshold) * total // x.whole_shape.numel()) + 1
        if enough < total:
            ids = torch.arange(-ends, enough - ends, device=x.rows.index.device).roll(-ends) % total
            route = x.rows.look_up(ids).moved(lambda index: index.to(x.device))
            return route(x.local.movedim(x.axis, 0)).movedim(0, x.axis)
    return x.whole("printing", asked=True)
