"""What a tensor says of itself, and its numbers leaving torch."""

from typing import Any

import torch
from torch import Tensor

from halograph.spread.tensor import Function, Spread, named, rule


def getters(names: str) -> list[Function]:
    return [getattr(Tensor, name).__get__ for name in names.split()]


@rule(
    *getters("dtype device layout itemsize is_cpu is_cuda is_meta is_mps is_xpu is_xla is_nested"),
    *getters("is_sparse is_sparse_csr is_quantized is_mkldnn nbytes"),
    *named("is_floating_point is_complex is_signed element_size get_device numel nelement"),
    *named("size dim ndimension result_type __hash__"),
)
def of_wrapper(func: Function, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


@rule(*named("tolist numpy __array__ __repr__ __format__", Tensor))
def of_whole(func: Function, x: Spread, *args: Any, **kwargs: Any) -> Any:
    return func(x.whole(func.__name__, asked=True), *args, **kwargs)
