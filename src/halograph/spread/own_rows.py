"""Tensors with one worker's shape that know whose rows they hold, as `hg.Shard` issues them.

Within a parallelized model they stand for whole `Spread` tensors. Outside one, a function runs on
the local numbers and never communicates, since one worker may call it alone. The tags then only
follow the rows, and what would pass one worker's result off as the whole graph's is refused.
"""

import copy
import sys
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Literal, NoReturn, TypeAlias

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass as untagged
from torch.utils._pytree import tree_map_only

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.sharded.model_call import current_call
from halograph.spread.layout import Layout
from halograph.spread.own_numbers import is_divided, refuse_ratio
from halograph.spread.tensor import Function, Spread

# For each function, `rule(function, args, kwargs)`. None stands for any other function.
OWN_RULES: dict[Function | None, Function] = {}


def refuse(fault: str, remedy: str) -> NoReturn:
    raise HalographError(
        f"{fault} {remedy}, or use hg.distribute, whose tensors stand for the whole graph."
    )


class Later:
    """`count` own rows, whose layout takes all workers to make, and so waits for a model.

    Without `make`, the workers' rows follow each other. Rows that are not `ordered` have no place
    of their own in the whole, and are paired with any others of their number, as they are locally.
    """

    is_collected = False  # Whether they were joined from parts, such as the seeds of batches.

    def __init__(
        self,
        count: int,
        make: Callable[[], Layout] | None = None,
        *,
        nodes: Layout | None = None,
        ordered: bool = False,
    ) -> None:
        self.count, self._make, self.nodes, self.ordered = count, make, nodes, ordered

    @cached_property
    def layout(self) -> Layout:
        """Collective."""
        if self._make is not None:
            return self._make()
        counts = group.all_gather([self.count])[0].astype(int)
        first, count = int(counts[: group.rank()].sum()), self.count

        def index() -> Tensor:
            return torch.arange(first, first + count, device=group.device())

        return Layout(count, int(counts.sum()), index, nodes=self.nodes)

    def check_scatter(self, operation: str) -> None:
        """Places in these rows are about to be scattered by."""


Held: TypeAlias = Layout | Later


def layout_of(rows: Held) -> Layout:
    """Collective."""
    return rows.layout if isinstance(rows, Later) else rows


def is_of_shard(rows: Held) -> bool:
    return rows.nodes is not None and rows.nodes.of_shard


def is_collected(rows: Held) -> bool:
    """Whether a script may take them for the whole graph's, which they are not."""
    return isinstance(rows, Later) and rows.is_collected and group.num_workers() > 1


def is_ordered(rows: Held) -> bool:
    return isinstance(rows, Layout) or rows.ordered


class Tagged(Tensor):
    """It is printed and pickled as a plain tensor."""

    _plain: Tensor | None = None

    @property
    def local(self) -> Tensor:
        """The same memory as a plain tensor. Caches know a constant one by its identity."""
        with untagged():
            if self.requires_grad:
                return self.as_subclass(Tensor)
            kept = self._plain
            if kept is None or kept.requires_grad or _place(kept) != _place(self):
                kept = self._plain = self.detach()
            return kept

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_whole = current_call() is not None or any(issubclass(t, Spread) for t in types)
        if is_whole and any(isinstance(x, Tagged) for x in operands(args, kwargs)):
            args, kwargs = tree_map_only(Tagged, whole_face, (args, kwargs))
            return func(*args, **kwargs)
        with untagged():
            return OWN_RULES.get(func, OWN_RULES[None])(func, args, kwargs)

    def whole_face(self) -> Tensor:
        raise NotImplementedError

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        twin = copy.deepcopy(self._as_leaf(), memo)
        twin.__class__, twin.__dict__ = type(self), vars(self) | {"_plain": None}
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_leaf().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.local)

    def _as_leaf(self) -> Tensor:
        return self.local.detach().requires_grad_(self.local.requires_grad)


def _place(x: Tensor) -> object:
    return x.data_ptr(), x.shape, x.stride(), x.dtype


class OwnRows(Tagged):
    """This worker's `rows` along `axis`. If it `points_to` rows, its values are places in them."""

    rows: Held
    axis: int
    points_to: Held | None = None

    def whole_face(self, rows: Layout | None = None) -> Spread:
        """Collective. `rows` take the place of its own, if those are in no order."""
        with untagged():
            current_worker().gradients.mark_sharded(self)
        rows, local = rows or layout_of(self.rows), self.local
        if self.points_to is not None:
            local = layout_of(self.points_to).index.to(local.device)[local]
        note_own(rows)
        return Spread(local, rows, self.axis)


class OwnEdges(OwnRows):
    """Node numbers that torch's own code sees only through `__torch_dispatch__`.

    An `edge_index` so takes no memory until it is read. And numbers that lie beyond the own nodes
    never reach a sparse matrix, whose constructor passes `__torch_function__` by and checks none.
    """

    whole: Spread | None  # Unless it was computed from an `edge_index`.
    _numbers: Callable[[], Tensor]

    @classmethod
    def of(cls, whole: Spread, numbers: Callable[[], Tensor]) -> "OwnEdges":
        """`numbers()` [2, own edges] are places among the own nodes, or else behind them."""
        edges = cls._wrapping(numbers, (2, whole.rows.count), whole.device)
        edges.whole, edges.rows, edges.axis = whole, whole.rows, 1
        edges.points_to = whole.rows.nodes
        return edges

    @classmethod
    def beyond(cls, numbers: Tensor) -> "OwnEdges":
        return cls._wrapping(lambda: numbers, numbers.shape, numbers.device)

    @classmethod
    def _wrapping(
        cls, numbers: Callable[[], Tensor], shape: tuple[int, ...], device: torch.device
    ) -> "OwnEdges":
        with torch.inference_mode(False):
            edges = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.int64, device=device)
        edges._numbers, edges.whole = numbers, None
        return edges

    @property
    def local(self) -> Tensor:
        if self._plain is None:
            self._plain = self._numbers()
        return self._plain

    def whole_face(self, rows: Layout | None = None) -> Spread:
        if self.whole is None:
            refuse(
                "A model got edges that were computed from a shard's edge_index, which numbers "
                "other workers' nodes in its own way.",
                "Pass shard.edge_index as it is and change it within the model",
            )
        if self.whole.rows.nodes.successor is not None:
            refuse(
                "A model got the edge_index of a shard whose nodes have moved since.",
                "Read shard.edge_index afresh after each shard.rebalance()",
            )
        note_own(self.whole.rows.nodes)
        note_own(self.whole.rows)
        return self.whole

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func._schema.is_mutable and isinstance(args[0], OwnEdges):
            refuse("This edge_index cannot be changed in place.", "Give edges a weight of zero")
        if "sparse" in func.name() and getattr(args[0], "points_to", None) is None:
            given = (x for x in operands(args, kwargs or {}) if isinstance(x, OwnEdges))
            if any(x.points_to is None or is_of_shard(x.points_to) for x in given):
                refuse(
                    "A sparse matrix from a shard's edge_index would lack other workers' nodes.",
                    "Make it within the parallelized model",
                )
        args, kwargs = tree_map_only(OwnEdges, lambda edges: edges.local, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: object) -> "OwnEdges":
        return self


class Partial(Tagged):
    """What `operation` made of one worker's rows alone.

    It may be read, and `hg.sum` completes it, as `backward` does a "sum". A "share" has been
    divided, so that it looks like the whole graph's mean, and may not be read.
    """

    operation: str
    kind: Literal["sum", "share", "other"]

    def __repr__(self) -> str:  # type: ignore[override]
        return super().__repr__() + " for one worker's rows" * (self.kind == "share")

    def __int__(self) -> int:
        return refuse_ratio() if is_divided(sys._getframe(1)) else int(self.item())

    def __float__(self) -> float:
        return refuse_ratio() if is_divided(sys._getframe(1)) else float(self.item())

    def whole_face(self) -> NoReturn:
        self.refuse("a model")

    def refuse(self, taker: str) -> NoReturn:
        refuse(
            f"`{self.operation}` covered only this worker's rows, so its result is wrong for "
            f"{taker}.",
            "Take hg.sum() or hg.mean() of one value per row, or compute it within the model",
        )


def tag(tensor: Tensor, rows: Held, axis: int = 0, points_to: Held | None = None) -> OwnRows:
    """In place, so that an optimizer that holds it still does."""
    if isinstance(tensor, torch.nn.Parameter):
        tensor._is_param = True  # type: ignore[attr-defined]
    if not isinstance(tensor, OwnRows):
        tensor.__class__ = OwnRows
    assert isinstance(tensor, OwnRows)
    tensor.rows, tensor.axis, tensor.points_to = rows, axis, points_to
    return tensor


def own_rows(local: Tensor, rows: Held, axis: int = 0, points_to: Held | None = None) -> OwnRows:
    """A tagged alias of `local`, which stays plain."""
    own = tag(local.as_subclass(Tensor), rows, axis, points_to)
    own._plain = None if local.requires_grad else local
    return own


def whole_face(value: Any) -> Any:
    """Collective: own rows as a spread tensor, and anything else as it is."""
    return value.whole_face() if isinstance(value, Tagged) else value


def note_own(rows: Layout) -> None:
    """The model that is running has met these as own rows, so its results must be such too."""
    if (call := current_call()) is not None:
        call.layouts.setdefault(rows, rows.gathers.count)


def operands(args: Iterable[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors among these arguments, and in their lists."""
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += operands(value, {})
    return found
