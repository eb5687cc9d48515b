"""torch's own sparse product, which is cuSPARSE on a GPU: our kernel's rival and fallback."""

import warnings
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from halograph.kernels.csr import Csr

_kept: WeakKeyDictionary[Csr, dict[object, Tensor]] = WeakKeyDictionary()


def multiply(csr: Csr, values: Tensor | None, x: Tensor) -> Tensor:
    """A @ x, in float32 or float64."""
    entries = len(csr.columns)
    if not 0 < entries <= csr.shape[0] * csr.shape[1]:  # cuSPARSE refuses so many duplicates.
        messages = x[csr.columns] if values is None else values[:, None] * x[csr.columns]
        return x.new_zeros(csr.shape[0], x.size(1)).index_add_(0, csr.entry_rows(), messages)
    if csr not in _kept:
        index = csr.columns.dtype if entries < 2**30 else torch.int64
        _kept[csr] = {"indptr": csr.indptr.to(index), "columns": csr.columns.to(index)}
    kept = _kept[csr]
    if values is None and x.dtype not in kept:
        kept[x.dtype] = x.new_ones(entries)
    _silence_beta_warning()
    arrays = (kept["indptr"], kept["columns"], kept[x.dtype] if values is None else values.detach())
    with torch.autocast(x.device.type, enabled=False):
        return torch.sparse_csr_tensor(*arrays, csr.shape, check_invariants=False) @ x


def forget(csr: Csr) -> None:
    """Free what `multiply` keeps for this matrix."""
    _kept.pop(csr, None)


@cache
def _silence_beta_warning() -> None:
    """torch gives it once, for the first CSR tensor of a process."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.zeros(1, 1, device="cpu").to_sparse_csr()
