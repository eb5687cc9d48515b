"""The rows of a union graph's matrix, set by set."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from halograph.kernels.first_order import first_order
from halograph.kernels.ops.take import put_rows
from halograph.runtime import buffers
from halograph.sharded.rows import Rows
from halograph.store.sets import EdgeSet, NodeSet, Sets


def rows_in_set(union: Rows, places: Tensor, of: NodeSet | EdgeSet, noun: str) -> Rows:
    """Some rows of the union, by their indices in their set. They keep their keys."""
    rows = union.part(places)
    return Rows(rows.index - of.first, of.count, noun, rows.keys)


class RowSets:
    """Each node set's `places` among the `union` rows ascend. Padding is in no set."""

    def __init__(self, union: Rows, sets: Sets, places: list[Tensor]) -> None:
        self.union, self.places, self._sets = union, places, sets
        self.counts = [len(each) for each in places]
        self._rows: dict[int, Rows] = {}

    @torch.inference_mode(False)
    def __getitem__(self, number: int) -> Rows:
        if number not in self._rows:
            nodes = self._sets.nodes[number]
            self._rows[number] = rows_in_set(self.union, self.places[number], nodes, "node")
        return self._rows[number]

    def split(self, x: Tensor, only: Collection[int] | None = None) -> list[Tensor | None]:
        """[union rows, ...] to a matrix for each set, or `only` for some."""
        numbers = range(len(self.counts))
        wanted = [number for number in numbers if only is None or number in only]
        parts = [x] if self._is_all(wanted) else _Split.apply(self, wanted, x)
        found = dict(zip(wanted, parts, strict=True))
        return [found.get(number) for number in numbers]

    def join(self, xs: Sequence[Tensor | None]) -> Tensor:
        """The reverse, with zeros for padding and for None."""
        given = {number: x for number, x in enumerate(xs) if x is not None}
        if self._is_all([*given]):
            return given.popitem()[1]
        return _Join.apply(self, [*given], *given.values())

    def _is_all(self, numbers: list[int]) -> bool:
        return len(numbers) == 1 and self.counts[numbers[0]] == len(self.union)

    def _split(self, numbers: list[int], x: Tensor) -> tuple[Tensor, ...]:
        def rows(places: Tensor) -> Tensor:
            out = buffers.empty((len(places), *x.shape[1:]), x.dtype, x.device)
            return torch.index_select(x, 0, places, out=out)

        return tuple(rows(self.places[number]) for number in numbers)

    def _join(self, numbers: list[int], xs: Sequence[Tensor]) -> Tensor:
        out = buffers.empty((len(self.union), *xs[0].shape[1:]), xs[0].dtype, xs[0].device)
        if sum(map(len, xs)) < len(out):
            out.zero_()
        for number, x in zip(numbers, xs, strict=True):
            assert x.shape == (self.counts[number], *out.shape[1:])  # The kernel checks no bounds.
            if len(x):
                put_rows(out, self.places[number], x.to(out.dtype))
        return out


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: RowSets, numbers: list[int], x: Tensor) -> tuple[Tensor, ...]:
        ctx.rows, ctx.numbers = rows, numbers
        return rows._split(numbers, x)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.rows._join(ctx.numbers, grads)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: RowSets, numbers: list[int], *xs: Tensor) -> Tensor:
        ctx.rows, ctx.numbers = rows, numbers
        return rows._join(numbers, xs)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.rows._split(ctx.numbers, grad)
