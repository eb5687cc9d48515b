"""What the harness asks of a contender."""

import re
from pathlib import Path


class Job:
    """The constructor is the preparation. It takes `inputs`, which names folders, the `device`, the
    case's setup and the contender's options."""

    @staticmethod
    def barrier() -> None:
        """Wait for the other workers, just before the clock starts."""

    def load(self, **case) -> None:
        """Get ready for a case, off the clock."""

    def step(self) -> object:
        """The work that is timed. Returns the loss, if there is one, without waiting for a GPU."""
        raise NotImplementedError

    def rest(self) -> dict[str, float] | None:
        """Follows each turn, off the clock, and may give figures for the table. One named "seconds"
        replaces the clock's."""

    def peak_bytes(self) -> int:
        return own_peak_bytes()

    def facts(self) -> dict:
        """For the record. All contenders of a case must agree on a "checksum"."""
        return {}


def own_peak_bytes() -> int:
    # Unlike getrusage, this does not inherit the parent's peak.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
