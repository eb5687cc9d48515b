"""What the harness asks of a contender."""

import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor


class Job:
    """The constructor is the preparation. It takes `inputs`, `device` and the suite's options."""

    @staticmethod
    def barrier() -> None:
        """Wait for the other workers, just before the clock starts."""

    def load(self, **case) -> None:
        """Get ready for a row, off the clock."""

    def step(self) -> Tensor | None:
        """The work that is timed. Returns the loss, if there is one, without waiting for a GPU."""
        raise NotImplementedError

    def rest(self) -> None:
        """Follows each turn, off the clock."""

    def peak_bytes(self) -> int:
        # Unlike getrusage, this does not inherit the parent's peak.
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    def rates(self) -> dict[str, float] | None:
        """What a gauge has measured, per second."""
        return None

    def checksum(self) -> int | None:
        """A number on which all contenders of a row must agree."""
        return None

    def partitioner(self) -> str | None:
        """What put the nodes in order, if anything did."""
        return None


def read(folder: str, *names: str) -> list[Tensor]:
    return [torch.from_numpy(np.load(Path(folder, f"{name}.npy"))) for name in names]
