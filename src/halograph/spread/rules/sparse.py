"""Sparse matrices: those made of spread tensors, and the product of any with spread rows."""

from typing import Any

import torch
from torch import Tensor

from halograph.spread.entries import Entries
from halograph.spread.operands import local_rows
from halograph.spread.sparse import PRODUCTS, SPARSE_MM, TRANSPOSED, SpreadMatrix, is_product
from halograph.spread.tensor import Function, Spread, by_rule, rule, spread_in


@rule(*PRODUCTS)
def plain_product(func: Function, matrix: Tensor, x: Tensor, reduce: str = "sum") -> Any:
    if matrix.layout not in TRANSPOSED or not is_product(func, matrix, x, reduce):
        return NotImplemented
    if not isinstance(x, Spread) or matrix.dense_dim():
        return NotImplemented
    if matrix.requires_grad and torch.is_grad_enabled():
        if func is not SPARSE_MM and not _is_constructed(matrix):
            return NotImplemented
        matrix = matrix.coalesce() if matrix.is_sparse else matrix
    is_raw = matrix.is_sparse and not matrix.is_coalesced()
    values = matrix._values() if is_raw else matrix.values()
    shape, is_transposed = (len(matrix), matrix.size(1)), matrix.layout == torch.sparse_csc
    entries = Entries(matrix, lambda: _indices(matrix), values, shape, is_transposed)
    return entries.times(x, mean=reduce == "mean")


def _is_constructed(matrix: Tensor) -> bool:
    """All products but `torch.sparse.mm` give the zeros a gradient, which a constructor drops."""
    step = matrix.grad_fn
    while step and step.name().startswith(("TBackward", "Coalesce", "ToSparse")):
        step = step.next_functions[0][0]
    return step is not None and step.name().startswith(("SparseCooT", "SparseCompressedT"))


def _indices(matrix: Tensor) -> Tensor:
    """[2, entries], with the compressed ones first."""
    if matrix.is_sparse:
        return matrix._indices()
    if matrix.layout == torch.sparse_csc:
        return _indices(matrix.detach().t())
    rows = torch.repeat_interleave(matrix.crow_indices().diff())
    return torch.stack([rows, matrix.col_indices()])


# torch's constructors pass `__torch_function__` by, and so arrive as operators.
@rule(torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors.default)
def from_coordinates(
    func: Function,
    _: int,
    __: int,
    size: list[int],
    indices: Tensor,
    values: Tensor,
    **options: Any,
) -> Tensor:
    is_coalesced = bool(options.get("is_coalesced"))
    return SpreadMatrix(indices, values, size, torch.sparse_coo, is_coalesced)


@rule(torch.ops.aten.sparse_compressed_tensor.comp_plain_value_size)
def from_compressed(
    func: Function, pointers: Tensor, minor: Tensor, values: Tensor, size: list[int], **options: Any
) -> Any:
    layout = options.get("layout")
    if layout not in TRANSPOSED or len(size) != 2 or isinstance(pointers, Spread):
        return NotImplemented
    rows = spread_in(minor, values)[0].rows
    major = torch.searchsorted(pointers.long(), rows.index.to(pointers.device), right=True) - 1
    indices = Spread(torch.stack([major, local_rows(minor, rows).long()]), rows, 1)
    return SpreadMatrix(indices, values, size, layout, True, layout == torch.sparse_csc)


@rule(torch.ops.aten.is_pinned.default)
def is_pinned(func: Function, x: Spread, *args: Any) -> Any:
    return func(x.local, *args)


@rule(torch.ops.aten.min.dim, torch.ops.aten.max.dim)
def bounds(func: Function, x: Spread, *args: Any) -> Any:
    """By these a constructor finds the size, or checks the indices."""
    if x.is_floating_point():
        return NotImplemented
    return by_rule(Tensor.min if func is torch.ops.aten.min.dim else Tensor.max, (x, *args), {})
