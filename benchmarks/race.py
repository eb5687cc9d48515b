"""Contenders take turns, so that a machine's changing speed hits all alike."""

import math
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from benchmarks.lineup import Lineup
from benchmarks.process import BenchmarkError, OutOfDeviceMemory, Process
from benchmarks.rules import Rules
from benchmarks.suites import Row, Suite

LEAD_IN = 2  # Steps that wake the card and refill torch's allocator before a repeated turn.


class Field:
    """The contenders still in a race. A baseline that runs out of device memory drops out."""

    def __init__(self, suite: Suite, processes: dict[str, Process]) -> None:
        self._may_drop = {c.name for c in suite.contenders if c.baseline and not c.launch}
        self.processes = dict(processes)

    def ask(self, request: str, arguments: dict[str, dict]) -> dict[str, list]:
        """The replies of the contenders in `arguments`, who work at the same time."""
        asked = [name for name in arguments if name in self.processes]
        for name in asked:
            self.processes[name].send(request, **arguments[name])
        replies = {}
        for name in asked:
            try:
                replies[name] = self.processes[name].receive()
            except OutOfDeviceMemory:
                if name not in self._may_drop:
                    raise
                del self.processes[name]
        return replies


def race(
    suite: Suite, lineup: Lineup, inputs: dict[str, str], rules: Rules
) -> Iterator[tuple[Row, dict]]:
    """Each row, with its measurements by contender. `inputs` names the graph's folders.

    A baseline that ran out of device memory has none.
    """
    for setup, rows in groupby(suite.rows, lambda row: row.setup):
        entered, prepared = Field(suite, lineup.ready()), {}
        common = {"inputs": inputs, "device": rules.device, **setup}
        for group in [suite.contenders] if rules.hurry else [[c] for c in suite.contenders]:
            prepared |= entered.ask("prepare", {c.name: common | c.options for c in group})
        for row in rows:
            field = Field(suite, entered.processes)
            field.ask("load", dict.fromkeys(prepared, row.case))
            turns = _take_turns(field, rules)
            results = {
                name: _result(prepared[name], turns[name], final, rules.warmup)
                for name, final in field.ask("finish", {name: {} for name in turns}).items()
            }
            _check_agreement(row, results)
            yield row, results
        if not rules.hurry:
            lineup.close()


def _take_turns(field: Field, rules: Rules) -> dict[str, list]:
    turns = {name: [] for name in field.processes}
    order = list(turns)
    for _ in range(rules.warmup + rules.rounds):
        for name in order:
            if replies := field.ask("step", {name: _plan_turn(turns[name], rules)}):
                turns[name].append(replies[name])
        order = order[1:] + order[:1]
    return turns


def _plan_turn(earlier: list[list[dict]], rules: Rules) -> dict:
    """As many steps as fill a turn, at the pace of the last one."""
    if not (rules.turn_seconds and earlier):
        return {"lead_in": 0, "repeats": 1}
    return {"lead_in": LEAD_IN, "repeats": math.ceil(rules.turn_seconds / _slowest(earlier[-1]))}


def _slowest(workers: list[dict]) -> float:
    return max(worker["seconds"] for worker in workers)


def _result(prepared: list[dict], turns: list[list[dict]], final: list[dict], warmup: int) -> dict:
    """One contender's record. A time is the slowest worker's, and memory is summed over workers."""
    seconds = [_slowest(turn) for turn in turns]
    quantiles = np.quantile(seconds[warmup:], [0, 0.25, 0.5, 0.75, 1]).tolist()
    device_peaks = [worker["peak_device_bytes"] for worker in final]
    shared = ("threads", "checksum", "rates", "kernels", "warnings", "partitioner", "versions")
    return {
        **dict(zip(("min", "q1", "median", "q3", "max"), quantiles, strict=True)),
        "seconds": seconds[warmup:],
        "repeats": [turn[0]["repeats"] for turn in turns[warmup:]],
        "warmup_seconds": seconds[:warmup],
        "prepare_seconds": _slowest(prepared),
        "prepare_peak_bytes": sum(worker["peak_bytes"] for worker in prepared),
        "peak_bytes": sum(worker["peak_bytes"] for worker in final),
        "peak_device_bytes": None if None in device_peaks else sum(device_peaks),
        "losses": [turn[0]["loss"] for turn in turns if turn[0]["loss"] is not None],
        "workers": len(final),
        **{key: final[0][key] for key in shared},
    }


def _check_agreement(row: Row, results: dict[str, dict]) -> None:
    checksums = {name: result["checksum"] for name, result in results.items()}
    if len(set(checksums.values())) > 1:
        raise BenchmarkError(f"The results of row {row.name!r} disagree. Checksums: {checksums}")
    for name, result in results.items():
        if not np.isfinite(result["losses"]).all():
            raise BenchmarkError(f"The loss of {name!r} in row {row.name!r} is not finite.")
