"""Telling the user when an operation needs a whole tensor on every worker."""

import inspect
import warnings
from dataclasses import dataclass, field

from halograph.base.errors import HalographError
from halograph.spread.arrays import Arrays

LARGE = 64 * 2**20
_LIBRARIES = ("halograph", "torch", "torch_geometric", "numpy", "copy")


@dataclass
class Gathers:
    """Those of one distributed graph."""

    strict: bool = False
    count: int = 0  # Those that the user did not ask for.
    has_warned: bool = False
    arrays: Arrays = field(default_factory=Arrays)

    def note(self, operation: str, size: int, *, asked: bool) -> None:
        """`size` bytes are about to be gathered. The user `asked` for them, as by `.numpy()`, or
        else the operation has no rule."""
        self.count += not asked
        if self.strict and size > (LARGE if asked else 0):  # A batch may have no node of a set.
            raise HalographError(
                f"{_describe(operation, size)}, which strict=True forbids. Select the rows that "
                "you need first, or leave strict out."
            )
        if size > LARGE and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"{_describe(operation, size)}. The result is right, but it takes that much "
                "memory on each. Later gathers are not reported.",
                stacklevel=1,
            )


def _describe(operation: str, size: int) -> str:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    where = f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
    return f"`{operation}`{where} gathers a whole tensor of {size / 2**20:,.1f} MB on every worker"
