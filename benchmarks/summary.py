"""The whole record in one table: Halograph beside the fastest peer of each row."""

from collections.abc import Iterator
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.ratios import peak


class Line(NamedTuple):
    suite: str
    row: dict
    contender: str
    peer: str | None

    @property
    def ours(self) -> dict:
        return self.row["results"][self.contender]

    @property
    def theirs(self) -> dict:
        return self.row["results"][self.peer]

    @property
    def speedup(self) -> float:
        return self.theirs["median"] / self.ours["median"]


def lines(record: dict) -> Iterator[Line]:
    for suite, entry in record["suites"].items():
        for row in entry["rows"]:
            times = {name: result["median"] for name, result in row["results"].items()}
            peers = [name for name in times if name in entry["baselines"]]
            for ours in (name for name in times if name not in peers):
                yield Line(suite, row, ours, min(peers, key=times.get, default=None))


def cells(line: Line) -> dict[str, str]:
    floor = line.row.get("floor", {}).get("seconds")
    results = [line.ours, line.theirs] if line.peer else [line.ours]
    return {
        "Suite": line.suite,
        "Graph": line.row["graph"],
        "Row": line.row["name"] + ("" if line.contender == "halograph" else f", {line.contender}"),
        "Halograph": _time(line.ours["median"]),
        "Fastest peer": f"{_time(line.theirs['median'])}, {line.peer}" if line.peer else "none ran",
        "Speed-up": f"{line.speedup:.2f}" if line.peer else "",
        "Floor": f"{_time(floor)} ({line.ours['median'] / floor:.2f})" if floor else "",
        "Peak MB, and the peer's": " / ".join(f"{peak(result) / 1e6:,.0f}" for result in results),
    }


def notes(record: dict) -> Iterator[str]:
    epochs = [line for line in lines(record) if line.suite == "epoch" and line.peer]
    for name in dict.fromkeys(line.contender for line in epochs):
        speedups = [line.speedup for line in epochs if line.contender == name]
        yield f"Epochs, {name}: a geometric mean of {geometric_mean(speedups):.2f}x."
    yield from _growth(record)


def _growth(record: dict) -> Iterator[str]:
    rows = {(r["graph"], r["name"]): r for r in record["suites"].get("epoch", {}).get("rows", [])}
    for (graph, name), large in rows.items():
        if graph == "large" and (medium := rows.get(("medium", name))):
            edges = record["graphs"]["large"]["edges"] / record["graphs"]["medium"]["edges"]
            for who in sorted(large["results"].keys() & medium["results"].keys()):
                after, before = large["results"][who], medium["results"][who]
                time, memory = after["median"] / before["median"], peak(after) / peak(before)
                yield (
                    f"From medium to large, per edge, {name}, {who}: "
                    f"time {time / edges - 1:+.0%}, memory {memory / edges - 1:+.0%}."
                )


def _time(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"
