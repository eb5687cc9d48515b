"""The machine itself. It takes turns with the contenders, so its rates hold for their minutes."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import torch

from benchmarks.contenders.job import Job
from halograph.kernels.ops.dense import sum_of_products

SIDE = 2048
NUMBERS = 2**27  # Far more than a cache holds.


class Gauge(Job):
    def __init__(self, **_: object) -> None:
        square, source, target = torch.randn(SIDE, SIDE), torch.ones(NUMBERS), torch.ones(NUMBERS)
        array, narrow = square.numpy(), torch.randn(512, 128)
        rows = torch.randn(2**16, 512)
        # Each rate is the best of these. NumPy's comes last, since its threads go on spinning.
        self._probes: list[tuple[str, int, Callable]] = [
            ("bytes", 2 * source.nbytes, lambda: target.copy_(source)),
            ("bytes", source.nbytes, source.sum),
            ("flops", 2 * SIDE**3, lambda: square @ square),
            ("flops", 2 * 128 * rows.numel(), lambda: sum_of_products([rows], [narrow], None)),
            ("flops", 2 * SIDE**3, lambda: array @ array),
        ]
        self._seconds = defaultdict(list)

    def step(self) -> None:
        for nth, (_, _, probe) in enumerate(self._probes):
            for _ in range(2):
                start = time.perf_counter()
                probe()
                self._seconds[nth].append(time.perf_counter() - start)

    def facts(self) -> dict:
        best = defaultdict(float)
        for nth, (unit, amount, _) in enumerate(self._probes):
            best[unit] = max(best[unit], amount / statistics.median(self._seconds[nth]))
        return {"rates": best}
