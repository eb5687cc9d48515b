"""Whether a parallelized module is running, and has met one worker's rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass
class ModelCall:
    """The outermost one."""

    # Each `Layout` that came as own rows, and how many gathers its graph had seen by then.
    layouts: dict[Any, int] = field(default_factory=dict)

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[ModelCall | None] = ContextVar("call", default=None)


def current_call() -> ModelCall | None:
    return _current.get()
