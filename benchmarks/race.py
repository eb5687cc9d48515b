"""Contenders take turns, so that a machine's changing speed hits all alike."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby

import numpy as np

from benchmarks.process import ContenderError, Process
from benchmarks.rows import Case, Row, Rules

TURN_SECONDS = 0.05  # Of short steps: thousands of times the cost of a launch or a synchronisation.
LEAD_IN = 2  # Steps that wake the card and refill torch's allocator before such a turn.


class Race:
    """A row's processes. One that dies or hangs loses its case, and starts anew for the next."""

    def __init__(self, row: Row, rules: Rules) -> None:
        self._row, self._rules = row, rules
        self._processes: dict[str, Process] = {}
        self._failed: dict[str, str] = {}

    def run(self, inputs: dict[str, str]) -> Iterator[tuple[Case, dict[str, dict], dict[str, str]]]:
        """Each case, its results by contender, and why the other contenders have none."""
        row, rules = self._row, self._rules
        names = [contender.name for contender in row.contenders]
        for (setup, dataset), cases in groupby(row.cases, lambda case: (case.setup, case.dataset)):
            data = {"data": str(rules.data / dataset)} if dataset else {}
            common, prepared = {"inputs": inputs | data, "device": rules.device, **setup}, {}
            for case in cases:
                self._failed = {}
                new = [contender for contender in row.contenders if contender.name not in prepared]
                for contender in new:
                    if contender.name not in self._processes:
                        self._processes[contender.name] = Process(contender, rules)
                self._ask("greet", {contender.name: {} for contender in new})
                for group in [new] if rules.hurry else [[contender] for contender in new]:
                    prepared |= self._ask("prepare", {c.name: common | c.options for c in group})
                self._ask("load", dict.fromkeys(names, case.load))
                turns = self._take_turns(names)
                results = {
                    name: _result(prepared[name], turns[name], final, row.warmup)
                    for name, final in self._ask("finish", {name: {} for name in names}).items()
                }
                prepared = {name: prepared[name] for name in results}
                failed = self._failed | _wrong(row, results)
                yield case, {name: results[name] for name in results if name not in failed}, failed
            if not rules.hurry:
                self.close()

    def close(self) -> None:
        with ExitStack() as stack:
            for process in self._processes.values():
                stack.callback(process.close)
                process.hang_up()
            self._processes = {}

    def _take_turns(self, order: list[str]) -> dict[str, list]:
        turns = {name: [] for name in order}
        for _ in range(self._row.warmup + self._row.rounds):
            for name in order:
                plan = {"lead_in": 0, "repeats": 1}
                if self._row.short and turns[name]:  # At the pace of its last turn.
                    repeats = math.ceil(TURN_SECONDS / _slowest(turns[name][-1]))
                    plan = {"lead_in": LEAD_IN, "repeats": repeats}
                turns[name] += self._ask("step", {name: plan}).values()
            order = order[1:] + order[:1]
        return turns

    def _ask(self, request: str, arguments: dict[str, dict]) -> dict[str, list]:
        """The replies of the contenders in `arguments`, who work at the same time."""
        for name in [name for name in arguments if name not in self._failed]:
            with self._surviving(name):
                self._processes[name].send(request, **arguments[name])
        replies = {}
        for name in [name for name in arguments if name not in self._failed]:
            with self._surviving(name):
                replies[name] = self._processes[name].receive()
        return replies

    @contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except ContenderError as error:
            print(error, file=sys.stderr)
            with (self._rules.out / "failures.log").open("a") as log:
                print(error, file=log)
            self._failed[name] = error.reason
            self._processes.pop(name).close()


def speedups(row: Row, results: dict[str, dict]) -> dict[str, dict[str, float]]:
    """Ratios of medians, by contender and baseline."""
    finished = [contender for contender in row.contenders if contender.name in results]
    return {
        ours.name: {
            other.name: results[other.name]["median"] / results[ours.name]["median"]
            for other in finished
            if other.baseline and other.baseline_of in (None, ours.name)
        }
        for ours in finished
        if not ours.baseline
    }


def _slowest(workers: list[dict]) -> float:
    return max(worker["seconds"] for worker in workers)


def _result(prepared: list[dict], turns: list[list[dict]], final: list[dict], warmup: int) -> dict:
    """A time is the slowest worker's, memory is summed over workers, and the rest is worker 0's."""
    seconds, first = [_slowest(turn) for turn in turns], [turn[0] for turn in turns]
    quartiles = np.quantile(seconds[warmup:], [0.25, 0.5, 0.75]).tolist()
    figures = [turn.get("figures", {}) for turn in first[warmup:]]
    return final[0] | {
        **dict(zip(("q1", "median", "q3"), quartiles, strict=True)),
        "seconds": seconds[warmup:],
        "repeats": [turn["repeats"] for turn in first[warmup:]],
        "warmup_seconds": seconds[:warmup],
        "prepare_seconds": _slowest(prepared),
        "peak_bytes": sum(worker["peak_bytes"] for worker in final),
        "peak_device_bytes": sum(worker["peak_device_bytes"] or 0 for worker in final),
        "losses": [turn["loss"] for turn in first if turn["loss"] is not None],
        "figures": {name: [each[name] for each in figures] for name in figures[0]},
        "workers": len(final),
    }


def _wrong(row: Row, results: dict[str, dict]) -> dict[str, str]:
    """Whose times cannot be trusted, and why. The first baseline's checksum counts as right."""
    judge = next((c.name for c in row.contenders if c.baseline and c.name in results), None)
    wrong = {}
    for name, result in results.items():
        if judge and result.get("checksum") != results[judge].get("checksum"):
            wrong[name] = f"its result differs from that of {judge}"
        elif not np.isfinite(result["losses"]).all():
            wrong[name] = "its loss is not finite"
    return wrong
