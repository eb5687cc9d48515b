"""torch's own sparse product, which is cuSPARSE on a GPU: our kernel's rival and fallback."""

import warnings
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from halograph.kernels.csr import Csr

_ones: WeakKeyDictionary[Csr, Tensor] = WeakKeyDictionary()


def multiply(csr: Csr, values: Tensor | None, x: Tensor) -> Tensor:
    """A @ x, in float32 or float64."""
    entries = len(csr.columns)
    if not 0 < entries <= csr.shape[0] * csr.shape[1]:  # cuSPARSE refuses so many duplicates.
        messages = x[csr.columns] if values is None else values[:, None] * x[csr.columns]
        return x.new_zeros(csr.shape[0], x.size(1)).index_add_(0, csr.entry_rows(), messages)
    if values is None:
        if csr not in _ones or _ones[csr].dtype != x.dtype:
            _ones[csr] = x.new_ones(entries)
        values = _ones[csr]
    index = csr.columns.dtype if entries < 2**31 else torch.int64
    with warnings.catch_warnings(), torch.autocast(x.device.type, enabled=False):
        warnings.filterwarnings("ignore", "Sparse")  # torch calls the layout a beta.
        arrays = (csr.indptr.to(index), csr.columns.to(index), values.detach())
        return torch.sparse_csr_tensor(*arrays, csr.shape, check_invariants=False) @ x


def forget(csr: Csr) -> None:
    """Free what `multiply` keeps for this matrix."""
    _ones.pop(csr, None)
