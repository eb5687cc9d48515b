"""A sparse tensor whose indices or values are spread."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from halograph.cluster import group
from halograph.spread.entries import Entries
from halograph.spread.layout import Layout
from halograph.spread.operands import local_rows
from halograph.spread.tensor import Function, Spread, named, spread_in

SPARSE_MM = torch.sparse.mm
PRODUCTS = [SPARSE_MM, *named("mm matmul mv spmm __matmul__")]
TRANSPOSED = {
    torch.sparse_coo: torch.sparse_coo,
    torch.sparse_csr: torch.sparse_csc,
    torch.sparse_csc: torch.sparse_csr,
}
_OF_WRAPPER = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda")),
    *named("size dim numel is_floating_point __len__ __hash__", Tensor),
}


def is_product(func: Function, matrix: Tensor, x: object, reduce: str) -> bool:
    """Whether torch would take the call, and the kernels can."""
    if not isinstance(x, Tensor) or x.layout != torch.strided or getattr(x, "axis", 0) != 0:
        return False
    dims = {"mv": (1,), "matmul": (1, 2), "__matmul__": (1, 2)}.get(func.__name__, (2,))
    has_mean = func is SPARSE_MM and matrix.layout == torch.sparse_csr
    return (
        (matrix.dim() == 2 and x.dim() in dims and len(x) == matrix.size(1))
        and (x.is_floating_point() and x.dtype == matrix.dtype)
        and x.device.type == matrix.device.type == group.device().type
        and (reduce == "sum" or (reduce == "mean" and has_mean))
    )


class SpreadMatrix(Tensor):
    """Any function but the few here gathers it. If that changes the plain tensor, this stands for
    that from then on."""

    def __new__(cls, indices: Tensor, values: Tensor, size: Any, *_: object) -> "SpreadMatrix":
        return Tensor._make_wrapper_subclass(cls, size, dtype=values.dtype, device=values.device)

    def __init__(
        self,
        indices: Tensor,
        values: Tensor,
        size: Any,
        layout: torch.layout,
        is_coalesced: bool,
        is_transposed: bool = False,
    ) -> None:
        """`indices` [2, entries] have the columns first if it `is_transposed`."""
        self._pairs, self._numbers, self._shape = indices, values, tuple(size)
        self._layout, self._is_coalesced, self._is_transposed = layout, is_coalesced, is_transposed
        self._plain: Tensor | None = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _OF_WRAPPER:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if args and isinstance(args[0], cls) and args[0]._is_spread():
            result = args[0]._by_rule(func, *args[1:], **kwargs)
            if result is not NotImplemented:
                return result
        return _on_plain(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.detach.default:  # Autograd saves the constructor's result.
            x = args[0]
            return cls(x._pairs, x._numbers, x._shape, x._layout, x._is_coalesced, x._is_transposed)
        return _on_plain(func, args, kwargs or {})

    def _is_spread(self) -> bool:
        with torch._C.DisableTorchFunctionSubclass():
            is_trained = self.requires_grad and self.is_leaf  # By the constructor's option.
        if is_trained and self._plain is None:
            self._plain = self._gathered().detach().requires_grad_()
        return self._plain is None and len(self._shape) == 2 and self._numbers.dim() == 1

    def _by_rule(self, func: Function, *args: Any, **kwargs: Any) -> Any:
        is_coo = self._layout == torch.sparse_coo
        is_by_rows = self._layout == torch.sparse_csr and not self._is_transposed
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__  # type: ignore[attr-defined]
        if func in PRODUCTS:
            return self._product(func, *args, **kwargs)
        if name == "to":
            is_same = self._numbers.to(*args, **kwargs) is self._numbers
            return self if is_same else NotImplemented
        if name == "_coalesced_" and is_coo:
            (self._is_coalesced,) = args
            return self
        if kwargs or (args and not (name == "transpose" and args in ((0, 1), (1, 0)))):
            return NotImplemented
        match name:
            case "layout":
                return self._layout
            case "is_sparse":
                return is_coo
            case "is_sparse_csr":
                return self._layout == torch.sparse_csr
            case "requires_grad":
                return self._numbers.requires_grad
            case "_nnz":
                return len(self._numbers)
            case "is_coalesced" if is_coo:
                return self._is_coalesced
            case "t" | "T" | "transpose":
                shape, layout = self._shape[::-1], TRANSPOSED[self._layout]
                options = (layout, not is_coo, not self._is_transposed)
                return SpreadMatrix(self._pairs, self._numbers, shape, *options)
            case "coalesce" if is_coo:
                return self if self._is_coalesced else self._sorted(torch.sparse_coo)
            case "to_sparse_csr":
                return self if self._layout == torch.sparse_csr else self._sorted(torch.sparse_csr)
            case "_indices" | "indices" if is_coo and (self._is_coalesced or name == "_indices"):
                return self._pairs.flip(0) if self._is_transposed else self._pairs
            case "col_indices" if is_by_rows:
                return self._pairs[1]
            case "crow_indices" if is_by_rows:
                counts = torch.bincount(self._pairs[0], minlength=self._shape[0])
                return torch.cat([counts.new_zeros(1), counts.cumsum(0)])
            case "values" if self._is_coalesced:
                return self._numbers
            case "_values" if is_coo:
                return self._numbers.detach()
        return NotImplemented

    def _product(self, func: Function, x: Any = None, reduce: str = "sum", **others: Any) -> Any:
        if others or not is_product(func, self, x, reduce):
            return NotImplemented
        if not isinstance(x, Spread):
            rows = self._nodes().for_total(len(x))
            x = Spread(local_rows(x, rows), rows)
        return self._entries().times(x, mean=reduce == "mean")

    def _nodes(self) -> Layout:
        return spread_in(self._pairs, self._numbers)[0].rows.nodes

    def _entries(self) -> Entries:
        pairs, (rows, columns) = self._pairs, self._shape
        return Entries(pairs, lambda: pairs, self._numbers, (rows, columns), self._is_transposed)

    def _sorted(self, layout: torch.layout) -> "SpreadMatrix":
        entries = self._entries().coalesced(self._nodes())
        return SpreadMatrix(entries.source, entries.values, self._shape, layout, True)

    def _gathered(self) -> Tensor:
        """Collective and differentiable."""
        indices, values = (
            x.whole("a sparse tensor") if isinstance(x, Spread) else x
            for x in (self._pairs, self._numbers)
        )
        shape, is_coo = self._shape, self._layout == torch.sparse_coo
        if self._is_transposed:
            indices, shape = (indices.flip(0), shape) if is_coo else (indices, shape[::-1])
        matrix = torch.sparse_coo_tensor(
            indices, values, shape, check_invariants=False, is_coalesced=self._is_coalesced or None
        )
        if is_coo:
            return matrix
        return matrix.to_sparse_csr().t() if self._is_transposed else matrix.to_sparse_csr()


def _on_plain(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = {id(x): x for x in tree_leaves((args, kwargs)) if isinstance(x, SpreadMatrix)}
    with torch.inference_mode(False), torch.enable_grad():  # One that is kept must stay trainable.
        plain = {key: x._gathered() if x._plain is None else x._plain for key, x in given.items()}
    before = {key: (x._version, x.requires_grad) for key, x in plain.items()}
    args, kwargs = tree_map_only(SpreadMatrix, lambda x: plain[id(x)], (args, kwargs))
    result = func(*args, **kwargs)
    for key, x in plain.items():
        if (x._version, x.requires_grad) != before[key] or result is x:
            given[key]._plain = x
    return result
