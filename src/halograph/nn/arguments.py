"""A call of a module's method, as a value."""

from collections.abc import Callable
from typing import Any, NamedTuple

Method = Callable[..., Any]  # A module's own.


class Arguments(NamedTuple):
    """Those of a call of a `Method`."""

    args: tuple[object, ...]
    kwargs: dict[str, object]

    @property
    def values(self) -> list[object]:
        return [*self.args, *self.kwargs.values()]
