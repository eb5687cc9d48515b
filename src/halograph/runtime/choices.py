"""What has been found out about the kernels on this process's GPU."""

from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass
class KernelChoices:
    verdicts: dict[Hashable, bool] = field(default_factory=dict)
    routes: dict[str, set[str]] = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)
