"""Running a function on own rows, and tagging its results."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.spread.layout import Layout
from halograph.spread.own_rows import (
    OWN_RULES,
    Held,
    Later,
    OwnEdges,
    OwnRows,
    Partial,
    Tagged,
    is_collected,
    is_of_shard,
    is_ordered,
    operands,
    refuse,
    tag,
)
from halograph.spread.tensor import Function, Rule


class Call:
    def __init__(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.tensors = operands(args, kwargs)
        self.own = [x for x in self.tensors if isinstance(x, OwnRows)]
        self.partials = [x for x in self.tensors if isinstance(x, Partial)]

    @property
    def name(self) -> str:
        return self.function.__name__.strip("_")

    def argument(self, position: int, *names: str, default: Any = None) -> Any:
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), default)

    def run(self) -> Any:
        """On the local numbers."""
        for x in self.own:
            if x.requires_grad:
                current_worker().gradients.mark_sharded(x)
        try:
            result = self.function(*self.args, **self.kwargs)
        except HalographError:
            raise
        except (IndexError, RuntimeError, ValueError):
            self._refuse_whole_operands()
            raise
        changed = self.args[0] if self.function is Tensor.__setitem__ else result
        if len(self.own) > 1 and changed is self.own[0]:
            changed.rows = _joined(changed.rows, self.own[-1].rows)
        return result

    def common_rows(self) -> Held:
        """Those of a result whose rows come from the same rows of each operand."""
        if self.partials:
            self.partials[0].refuse(f"`{self.name}` with rows")
        rows = next((x.rows for x in self.own if is_ordered(x.rows)), self.own[0].rows)
        for other in self.own:
            if other.rows is not rows:
                check_same_placement(rows, other.rows, f"`{self.name}`")
                rows = _joined(rows, other.rows)
        return rows

    def new_tensors(self, result: Any) -> Iterator[Tensor]:
        """Those without a tag, which a plain argument that was changed in place is too."""
        for x in result if isinstance(result, tuple | list) else (result,):
            if type(x) is Tensor and x.layout == torch.strided:
                yield x

    def as_rows(self, result: Any, rows: Held, axis: int) -> Any:
        for x in self.new_tensors(result):
            tag(x, rows, axis)
        return result

    def as_partial(self, result: Any, kind: Literal["sum", "share", "other"] = "other") -> Any:
        """One worker's rows are all rows."""
        for x in self.new_tensors(result) if group.num_workers() > 1 else ():
            x.__class__ = Partial
            assert isinstance(x, Partial)
            x.operation, x.kind = self.partials[0].operation if self.partials else self.name, kind
        return result

    def _refuse_whole_operands(self) -> None:
        plain = [x for x in self.tensors if not isinstance(x, Tagged)]
        if any(x.dim() for x in plain) and any(is_collected(x.rows) for x in self.own):
            refuse(
                f"`{self.name}` got rows that were collected from batches, which are this worker's "
                "share alone, beside a tensor that does not fit them.",
                "Collect that from the batches too",
            )
        for rows in (x.rows for x in self.own if isinstance(x.rows, Layout)):
            if rows.count != rows.total and any(rows.total in x.shape for x in plain):
                refuse(
                    f"`{self.name}` got a tensor of all {rows.total:,} rows beside this worker's "
                    f"{rows.count:,}.",
                    "Take shard.scatter() of it first",
                )


def own_rule(*functions: Function | None) -> Callable[[Rule], Rule]:
    """Registers `rule(call)`, which runs the function and tags its result."""

    def register(rule: Rule) -> Rule:
        OWN_RULES.update(dict.fromkeys(functions, lambda *call: rule(Call(*call))))
        return rule

    return register


def loose(count: int, origin: Held) -> Later:
    """Rows in no order that the whole graph has."""
    return Later(count, nodes=origin.nodes)


def with_values_of(result: Any, source: Tensor) -> Any:
    """`result` holds some of the numbers of `source`, so they are places in the same rows."""
    if isinstance(result, tuple | list) and type(result) in (tuple, list):
        return type(result)(with_values_of(x, source) for x in result)
    if not isinstance(source, OwnRows) or source.points_to is None or type(result) is not OwnRows:
        return result
    if result.dtype not in (torch.int32, torch.int64):
        return result
    result.points_to = target = source.points_to
    if isinstance(source, OwnEdges) and result.numel() and result.max() >= target.count:
        edges = OwnEdges.beyond(result.local.long())
        return tag(edges, result.rows, result.axis, target)
    return result


def check_same_placement(a: Held, b: Held, taker: str) -> None:
    """Rows could follow their nodes only with all workers' help, which a model has."""
    ours, theirs = a.nodes, b.nodes
    if ours is theirs or not (ours and theirs and ours.of_shard and theirs.of_shard):
        return
    if is_ordered(a) and is_ordered(b) and not torch.equal(ours.index, theirs.index):
        refuse(
            f"{taker} got rows that another matrix or shard has ordered and placed, or this shard "
            "before its nodes moved.",
            "Keep rows with `shard[name] = rows`, gather them there and scatter them here",
        )


def _joined(a: Held, b: Held) -> Held:
    """In a batch, the layout also says how many layers the rows have passed."""
    if isinstance(a, Later) and isinstance(b, Layout) and not is_of_shard(b):
        return b if a.count == b.count else a  # `a` has passed none, or was cut from b's input.
    if not (isinstance(a, Layout) and isinstance(b, Layout)) or a.nodes.of_shard:
        return a
    is_alike = a.nodes is b.nodes and (a.count, a.total) == (b.count, b.total)
    return a.joined(b) if is_alike else a
