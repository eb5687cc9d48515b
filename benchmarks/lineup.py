"""The processes of all of a suite's contenders."""

import sys

from benchmarks.process import Process
from benchmarks.rules import Rules
from benchmarks.suites import Contender


class Lineup:
    """Starts them together, and ends them on leaving a `with` block."""

    def __init__(self, contenders: list[Contender], rules: Rules) -> None:
        self._contenders, self._rules = contenders, rules
        self._processes: dict[str, Process] = {}

    def __enter__(self) -> "Lineup":
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self.close(patient=error_type is None)

    def start(self) -> None:
        """Start those that are not running, without waiting for them."""
        rules = self._rules
        for contender in self._contenders:
            if contender.name not in self._processes:
                python = rules.pythons.get(contender.peer, sys.executable)
                process = Process(contender, python, rules.device, rules.timeout)
                self._processes[contender.name] = process

    def __getitem__(self, name: str) -> Process:
        return self._processes[name]

    def drop(self, name: str) -> None:
        """End one at once. The next `start` replaces it."""
        self._processes.pop(name).close(patient=False)

    def close(self, *, patient: bool = True) -> None:
        for process in self._processes.values():
            process.hang_up()
        for name in list(self._processes):
            self._processes[name].close(patient=patient)
            del self._processes[name]
