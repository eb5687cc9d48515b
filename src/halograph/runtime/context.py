"""What kernels use of the worker that they run on, and the one place that says which it is."""

from collections.abc import Iterator
from contextlib import contextmanager

from halograph.runtime.budget import Budget
from halograph.runtime.choices import KernelChoices
from halograph.runtime.pool import BufferPool
from halograph.runtime.timeline import Timeline


class Runtime:
    """A `cluster.worker.Worker` owns one, and enters it with itself."""

    def __init__(self, kernel_choices: KernelChoices) -> None:
        self.kernel_choices = kernel_choices
        self.budget = Budget()
        self.pool = BufferPool(self.budget)
        self.timeline = Timeline()

    @contextmanager
    def entered(self) -> Iterator[None]:
        global _current
        outer, _current = _current, self
        try:
            yield
        finally:
            _current = outer


# Not a context variable, which the threads of autograd and of the loaders would not see.
_current = Runtime(KernelChoices())


def current_runtime() -> Runtime:
    return _current
