"""A worker's memory budget, on either kind of device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from halograph.runtime import budget, buffers
from halograph.runtime.pooled_results import PooledResults


@contextmanager
def limited(size: int | None, device: torch.device) -> Iterator[None]:
    if size is None:
        yield
    elif device.type != "cpu":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, size / total), device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0, device)
    else:
        buffers.release()  # What is idle now is not on disk.
        try:
            with budget.limited(size), PooledResults():
                yield
        finally:
            buffers.release()
