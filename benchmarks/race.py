"""Contenders take turns, one step each, so that a machine's changing speed hits all alike."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from benchmarks.process import BenchmarkError, Process
from benchmarks.suites import Row, Suite


@dataclass(frozen=True)
class Rules:
    rounds: int
    warmup: int
    timeout: float
    pythons: dict[str, str]  # Each peer's interpreter.
    device: str = "cpu"


def race(suite: Suite, inputs: dict[str, str], rules: Rules) -> Iterator[tuple[Row, dict]]:
    """Each row, with its measurements by contender. `inputs` names the graph's folders."""
    for setup, rows in groupby(suite.rows, lambda row: row.setup):
        with ExitStack() as stack:
            processes = {}
            for contender in suite.contenders:
                python = rules.pythons.get(contender.peer, sys.executable)
                process = Process(contender, python, rules.device, rules.timeout)
                processes[contender.name] = stack.enter_context(closing(process))
            # Imports may overlap, but nothing that is timed.
            for process in processes.values():
                process.ask("greet")
            prepared = {
                contender.name: processes[contender.name].ask(
                    "prepare", inputs=inputs, device=rules.device, **setup, **contender.options
                )
                for contender in suite.contenders
            }
            for row in rows:
                steps = _take_turns(processes, row, rules)
                results = {
                    name: _result(prepared[name], steps[name], process.ask("finish"), rules.warmup)
                    for name, process in processes.items()
                }
                _check_agreement(row, results)
                yield row, results


def _take_turns(processes: dict[str, Process], row: Row, rules: Rules) -> dict[str, list]:
    for process in processes.values():
        process.ask("load", **row.case)
    order = list(processes)
    steps = {name: [] for name in order}
    for _ in range(rules.warmup + rules.rounds):
        for name in order:
            steps[name].append(processes[name].ask("step"))
        order.append(order.pop(0))
    return steps


def _result(prepared: list[dict], steps: list[list[dict]], final: list[dict], warmup: int) -> dict:
    """One contender's record. A time is the slowest worker's, and memory is summed over workers."""
    seconds = [max(worker["seconds"] for worker in step) for step in steps]
    quantiles = np.quantile(seconds[warmup:], [0, 0.25, 0.5, 0.75, 1]).tolist()
    return {
        **dict(zip(("min", "q1", "median", "q3", "max"), quantiles, strict=True)),
        "seconds": seconds[warmup:],
        "warmup_seconds": seconds[:warmup],
        "prepare_seconds": max(worker["seconds"] for worker in prepared),
        "prepare_peak_bytes": sum(worker["peak_bytes"] for worker in prepared),
        "peak_bytes": sum(worker["peak_bytes"] for worker in final),
        "losses": [step[0]["loss"] for step in steps if step[0]["loss"] is not None],
        "workers": len(final),
        **{key: final[0][key] for key in ("threads", "checksum", "versions")},
    }


def _check_agreement(row: Row, results: dict[str, dict]) -> None:
    checksums = {name: result["checksum"] for name, result in results.items()}
    if len(set(checksums.values())) > 1:
        raise BenchmarkError(f"The results of row {row.name!r} disagree. Checksums: {checksums}")
    for name, result in results.items():
        if not np.isfinite(result["losses"]).all():
            raise BenchmarkError(f"The loss of {name!r} in row {row.name!r} is not finite.")
