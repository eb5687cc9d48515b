"""How far an import has come, for whoever wants to draw it."""

from collections.abc import Callable
from contextvars import ContextVar

# Takes the stage, how much of it is done, and of how much (None if that is unknown).
Watcher = Callable[[str, int, int | None], None]
watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def report(stage: str, done: int = 0, total: int | None = None) -> None:
    if (watch := watcher.get()) is not None:
        watch(stage, done, total)
