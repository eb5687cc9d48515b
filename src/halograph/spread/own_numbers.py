"""Python numbers that describe one worker's rows, and must not pass for the whole graph's."""

import dis
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NoReturn

from halograph.base.errors import HalographError


def refuse_ratio(*_: object) -> NoReturn:
    raise HalographError(
        "A number that was read from one worker's rows was divided, or divided by, so the result "
        "is that worker's alone. Take hg.mean() of one value per row, join counts by hg.sum() "
        "before you read them, or use hg.distribute, whose tensors stand for the whole graph."
    )


def refuse_copies(taker: str) -> NoReturn:
    raise HalographError(
        f"{taker} would count a batch's nodes or edges once for each worker that drew them. Keep "
        "to the seeds, as `x[: batch.batch_size]`, take a mean over the nodes, or give the loader "
        "a Data from hg.distribute, whose batches have each node once."
    )


def _keeping_the_tag(name: str) -> Callable[..., Any]:
    def method(self: Any, other: object) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        is_int = isinstance(self, int) and isinstance(other, int) and "div" not in name
        result = getattr(int(self) if is_int else float(self), name)(other)
        if name == "__rtruediv__" or (name == "__truediv__" and isinstance(other, OwnNumber)):
            refuse_ratio()
        if name == "__truediv__" or isinstance(self, _Share) or isinstance(other, _Share):
            return _Share(result)
        return own_numbers(result)

    return method


class OwnNumber:
    """As `mask.sum().item()` gives. It may be added up, printed, and given to `hg.sum`."""

    __add__, __radd__ = map(_keeping_the_tag, ("__add__", "__radd__"))
    __sub__, __rsub__ = map(_keeping_the_tag, ("__sub__", "__rsub__"))
    __mul__, __rmul__ = map(_keeping_the_tag, ("__mul__", "__rmul__"))
    __truediv__, __rtruediv__ = map(_keeping_the_tag, ("__truediv__", "__rtruediv__"))

    def __reduce_ex__(self: Any, protocol: object) -> Any:
        kind = int if isinstance(self, int) else float
        return kind, (kind(self),)


class _OwnInt(OwnNumber, int):
    pass


class _OwnFloat(OwnNumber, float):
    pass


class _Share(_OwnFloat):
    """Divided, so that it looks like the whole graph's mean. It may still go to `hg.sum`."""

    __repr__ = __format__ = __round__ = __reduce_ex__ = refuse_ratio  # type: ignore[assignment]
    __lt__ = __le__ = __gt__ = __ge__ = refuse_ratio


class Count(int):
    """A number of own rows, which is pickled as a plain one."""

    def __reduce_ex__(self, protocol: object) -> Any:
        return int, (int(self),)


class NumRows(Count):
    """As `shard.num_nodes`. A model gets that of all workers, since it sees all their rows."""

    total: int

    def whole_face(self) -> int:
        return self.total


class NumSeeds(Count):
    """`batch.batch_size`. In a model it cuts each worker's own rows, and else counts all seeds."""


def own_numbers(value: Any) -> Any:
    """A number, or lists of them, tagged."""
    if type(value) is list:
        return [own_numbers(each) for each in value]
    kind = {int: _OwnInt, float: _OwnFloat}.get(type(value))
    return kind(value) if kind else value


def is_divided(caller: FrameType) -> bool:
    """Whether the call that `caller` is making stands directly beside a `/`.

    Only the code can tell, since Python strips a tag from what `int`, `float` and `len` return.
    """
    return _is_divided(caller.f_code, caller.f_lasti)


@lru_cache(256)
def _is_divided(code: CodeType, offset: int) -> bool:
    steps = [(step, span) for step in dis.get_instructions(code) if (span := _span(step))]
    call = next((span for step, span in reversed(steps) if step.offset <= offset), None)
    for step, span in steps:  # The first later one whose source holds the call takes its result.
        if (
            call
            and step.offset > offset
            and span != call
            and span[0] <= call[0] <= call[1] <= span[1]
        ):
            return step.opname == "BINARY_OP" and step.argrepr in ("/", "/=")
    return False


def _span(step: dis.Instruction) -> tuple[Any, Any] | None:
    """The line and column at which its source starts, and those at which it ends."""
    place = step.positions
    if place is None or None in place:
        return None
    return (place.lineno, place.col_offset), (place.end_lineno, place.end_col_offset)
