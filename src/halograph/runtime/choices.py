"""What has been found out about the kernels on this process's GPU."""

from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass
class KernelChoices:
    verdicts: dict[Hashable, bool] = field(default_factory=dict)  # Whether ours runs, by variant.
    routes: dict[str, set[str]] = field(default_factory=dict)  # By operation.
    warned: set[str] = field(default_factory=set)

    def summary(self) -> dict[str, list[str]]:
        return {operation: sorted(routes) for operation, routes in sorted(self.routes.items())}
