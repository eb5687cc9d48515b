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

    @property
    def items(self) -> list[object]:
        """The `values`, with each pair or dictionary among them unpacked."""
        found: list[object] = []
        for value in self.values:
            if isinstance(value, dict):
                found += value.values()
            else:
                found += value if isinstance(value, tuple) else [value]
        return found
