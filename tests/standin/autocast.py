"""CUDA's autocast rules, for the operations that graph models use. The CPU's differ."""

from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from standin import NAME
from standin.operators import operator_named

_HALF = "addmm addmv baddbmm bmm einsum gru_cell linear lstm_cell matmul mm mv prelu"
_FULL = """binary_cross_entropy_with_logits cdist cosine_similarity cumsum exp expm1 group_norm
layer_norm linalg_vector_norm log log1p log_softmax.int logsumexp mse_loss nll_loss
pow.Tensor_Scalar reciprocal rsqrt softmax.int softplus sum sum.dim_IntList"""
_WIDEST = "addcdiv addcmul bilinear dot index_put scatter_add tensordot"
_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_fallbacks, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")


def install():
    _fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype_for in ((_HALF, _half), (_FULL, lambda _: torch.float32), (_WIDEST, _widest)):
        for op in map(operator_named, names.split()):
            _kernels.impl(op, partial(_cast, op, dtype_for), "AutocastPrivateUse1")


def _half(_):
    return torch.get_autocast_dtype(NAME)


def _widest(args):
    is_full = any(getattr(leaf, "dtype", None) == torch.float32 for leaf in tree_leaves(args))
    return torch.float32 if is_full else _half(args)


def _cast(op, dtype_for, *args, **kwargs):
    def cast(tensor):
        is_left = tensor.is_cpu or not tensor.is_floating_point() or tensor.dtype == torch.float64
        return tensor if is_left else tensor.to(dtype)

    dtype = dtype_for(args)
    with torch._C._ExcludeDispatchKeyGuard(_KEY):
        return op(*tree_map_only(torch.Tensor, cast, args), **kwargs)
