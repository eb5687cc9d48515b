"""What kernels use of the process that they run in."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field

from torch import Tensor

from halograph.runtime.budget import Budget
from halograph.runtime.graphs import StepGraph
from halograph.runtime.pool import BufferPool
from halograph.runtime.timeline import Timeline


@dataclass
class KernelChoices:
    """What has been found out about the kernels on this process's GPU."""

    verdicts: dict[Hashable, bool] = field(default_factory=dict)  # Whether ours runs, by variant.
    routes: dict[str, set[str]] = field(default_factory=dict)  # By operation.
    warned: set[str] = field(default_factory=set)

    def summary(self) -> dict[str, list[str]]:
        return {operation: sorted(routes) for operation, routes in sorted(self.routes.items())}


class Runtime:
    """A process has one for all its launches, since its buffers and maps of files outlive them."""

    def __init__(self) -> None:
        self.capturing: StepGraph | None = None
        # For each, the bytes that it keeps between replays, and that torch counts as free.
        self.step_graphs = weakref.WeakKeyDictionary[StepGraph, int]()
        self.replacements = 0  # Of tensors that a captured step may use.
        self.kernel_choices = KernelChoices()
        self.budget = Budget()
        self.pool = BufferPool(self.budget)
        self.timeline = Timeline()
        self.pinned_files = weakref.WeakValueDictionary[int, Tensor]()  # By address.


_runtime = Runtime()


def current_runtime() -> Runtime:
    return _runtime
