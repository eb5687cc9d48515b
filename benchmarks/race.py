"""Contenders take turns, so that a machine's changing speed hits all alike."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby

import numpy as np

from benchmarks.lineup import Lineup
from benchmarks.process import ContenderError
from benchmarks.rules import Rules
from benchmarks.suites import Row, Suite

LEAD_IN = 2  # Steps that wake the card and refill torch's allocator before a repeated turn.


class Field:
    """The contenders of one row. One that dies or hangs drops out, and the others go on."""

    def __init__(self, lineup: Lineup) -> None:
        self._lineup = lineup
        self.failed: dict[str, str] = {}

    def ask(self, request: str, arguments: dict[str, dict]) -> dict[str, list]:
        """The replies of the contenders in `arguments`, who work at the same time."""
        for name in [name for name in arguments if name not in self.failed]:
            with self._surviving(name):
                self._lineup[name].send(request, **arguments[name])
        replies = {}
        for name in [name for name in arguments if name not in self.failed]:
            with self._surviving(name):
                replies[name] = self._lineup[name].receive()
        return replies

    @contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except ContenderError as error:
            print(error, file=sys.stderr)
            self.failed[name] = error.reason
            self._lineup.drop(name)


def race(
    suite: Suite, lineup: Lineup, inputs: dict[str, str], rules: Rules
) -> Iterator[tuple[Row, dict[str, dict], dict[str, str]]]:
    """Each row, its measurements by contender, and why the other contenders have none.

    `inputs` names the graph's folders. A contender that died or hung starts anew for the next row.
    """
    names = [c.name for c in suite.contenders]
    for setup, rows in groupby(suite.rows, lambda row: row.setup):
        common, prepared = {"inputs": inputs, "device": rules.device, **setup}, {}
        for row in rows:
            lineup.start()
            field, new = Field(lineup), [c for c in suite.contenders if c.name not in prepared]
            field.ask("greet", {c.name: {} for c in new})
            for group in [new] if rules.hurry else [[c] for c in new]:
                prepared |= field.ask("prepare", {c.name: common | c.options for c in group})
            field.ask("load", dict.fromkeys(names, row.case))
            turns = _take_turns(field, names, rules)
            results = {
                name: _result(prepared[name], turns[name], final, rules.warmup)
                for name, final in field.ask("finish", {name: {} for name in names}).items()
            }
            prepared = {name: prepared[name] for name in results}
            wrong = _wrong(suite, results)
            yield row, {n: r for n, r in results.items() if n not in wrong}, field.failed | wrong
        if not rules.hurry:
            lineup.close()


def _take_turns(field: Field, order: list[str], rules: Rules) -> dict[str, list]:
    turns = {name: [] for name in order}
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


def _wrong(suite: Suite, results: dict[str, dict]) -> dict[str, str]:
    """Whose times cannot be trusted, and why. The first baseline's checksum counts as right."""
    judge = next((c.name for c in suite.contenders if c.baseline and c.name in results), None)
    wrong = {}
    for name, result in results.items():
        if judge and result["checksum"] != results[judge]["checksum"]:
            wrong[name] = f"its result differs from that of {judge}"
        elif not np.isfinite(result["losses"]).all():
            wrong[name] = "its loss is not finite"
    return wrong
