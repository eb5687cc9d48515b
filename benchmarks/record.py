"""The record of a run. It is saved after every row, so that a failure keeps the finished ones."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks import floors, machine
from benchmarks.inputs import ensure_form, ensure_graph
from benchmarks.lineup import Lineup
from benchmarks.process import OUT_OF_MEMORY, why_missing
from benchmarks.race import race
from benchmarks.ratios import compare, geometric_means
from benchmarks.rules import Rules
from benchmarks.suites import GAUGE, Suite


def write_whole(path: Path, text: str) -> None:
    """A kill in the middle leaves the earlier file."""
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(text)
    draft.replace(path)


class Record:
    def __init__(self, path: Path, rules: Rules, card: dict | None) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._rules = path, rules
        settings = ("device", "rounds", "warmup", "turn_seconds", "hurry")
        self.data = {
            "machine": machine.describe(),
            "card": card,
            **{name: getattr(rules, name) for name in settings},
            "graphs": {},
            "suites": {},
        }

    def begin(self, name: str, suite: Suite) -> Suite:
        """Add an empty suite, and return it without the peers that cannot run."""
        skipped = {
            c.name: reason
            for c in suite.contenders
            if c.peer and (reason := why_missing(c.peer, self._rules.pythons[c.peer]))
        }
        baselines = [c.name for c in suite.contenders if c.baseline]
        self.data["suites"][name] = {"rows": [], "baselines": baselines, "skipped": skipped}
        left = [c for c in suite.contenders if c.name not in skipped]
        return replace(suite, contenders=left + [GAUGE] * bool(left and suite.gauged))

    def measure(self, name: str, suite: Suite, lineup: Lineup, graph: Path) -> Iterator[dict]:
        """Each row, once it is saved."""
        entry, card = self.data["suites"][name], self.data["card"]
        for row, results, failed in race(suite, lineup, self._inputs(suite, graph), self._rules):
            about = {"graph": graph.name, "name": row.name, **row.setup, **row.case}
            size = self.data["graphs"][graph.name]
            if card and name == "product":
                about["floor"] = floors.of_product(
                    size, row.case["width"], card["copy_bytes_per_second"]
                )
            if gauge := results.pop(GAUGE.name, None):
                about["rates"] = gauge["rates"]
                about["floor"] = floors.of_epoch(size, row.setup, gauge["rates"])
            ratios = compare(suite.contenders, results)
            entry["rows"].append({**about, "results": results, "failed": failed, "ratios": ratios})
            self.save()
            yield entry["rows"][-1]

    def save(self) -> None:
        for entry in self.data["suites"].values():
            entry["geometric_means"] = geometric_means(entry["rows"])
        write_whole(self._path, json.dumps(self.data, indent=1) + "\n")

    def is_sound(self) -> bool:
        """Whether no contender failed. A baseline that does not fit the card is a result."""
        return all(
            name in entry["baselines"] and reason == OUT_OF_MEMORY
            for entry in self.data["suites"].values()
            for row in entry["rows"]
            for name, reason in row["failed"].items()
        )

    def _inputs(self, suite: Suite, graph: Path) -> dict[str, str]:
        """The folders of the graph and of each form that the suite needs, made if missing."""
        new = {**ensure_graph(graph), "conversion_seconds": {}}
        about = self.data["graphs"].setdefault(graph.name, new)
        inputs = {"graph": str(graph)}
        for contender in suite.contenders:
            for form in contender.forms:
                folder, about["conversion_seconds"][form] = ensure_form(graph, form)
                inputs[form] = str(folder)
        return inputs
