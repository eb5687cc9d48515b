"""A record of measurements as Markdown."""

from benchmarks import summary
from benchmarks.process import OUT_OF_MEMORY
from benchmarks.ratios import peak

FLOOR = (
    "The floor is the time to read 32-bit row pointers and columns and the operand once, and to "
    "write the result once, at the measured rate of a copy."
)


def render(record: dict) -> str:
    machine, card = record["machine"], record["card"]
    lines = [
        f"{machine['cpu']}, {machine['cores']} cores, {machine['memory_bytes'] / 1e9:.0f} GB. "
        f"{record['rounds']} interleaved rounds after {record['warmup']} of warm-up.",
        "",
    ]
    if card:
        lines.append(
            f"- Device {record['device']}: {card['name']}, {card['memory_bytes'] / 1e9:.0f} GB, "
            f"copies at {card['copy_bytes_per_second'] / 1e9:,.0f} GB/s (read plus written). "
            f"torch {card['torch']}, CUDA {card['cuda']}, Triton {card['triton']}"
        )
    for name, graph in record["graphs"].items():
        lines.append(f"- {name}: {graph['nodes']:,} nodes, {graph['edges']:,} edges")
    for name, suite in record["suites"].items():
        lines += ["", f"## {name}", "", *_table(suite["rows"], record), *_notes(suite)]
    if best := [*map(summary.cells, summary.lines(record))]:
        lines += ["", "## Summary", "", *_as_table(best), ""]
    return "\n".join(lines + [f"- {note}" for note in summary.notes(record)])


def progress(suite: str, row: dict) -> str:
    """One row in one line."""
    parts = [f"{name} {result['median'] * 1e3:,.3f} ms" for name, result in row["results"].items()]
    if "floor" in row:
        parts.append(f"floor {row['floor']['seconds'] * 1e3:,.3f} ms")
    parts += [
        f"{ratio['contender']} {ratio['speedup']:.2f}x {ratio['baseline']}"
        for ratio in row["ratios"]
        if ratio["baseline"].startswith("best ")
    ]
    parts += [f"{name} failed: {reason}" for name, reason in row["failed"].items()]
    return f"{suite} {row['graph']} {row['name']}: {', '.join(parts)}"


def _table(rows: list[dict], record: dict) -> list[str]:
    lines = [
        {"Graph": row["graph"], "Row": row["name"], "Contender": contender}
        | _measurements(row, contender, record)
        for row in rows
        for contender in (*row["results"], *row["failed"])
    ]
    return _as_table(lines)


def _as_table(lines: list[dict[str, str]]) -> list[str]:
    if not lines:
        return ["Nothing was measured."]
    columns = list(dict.fromkeys(column for line in lines for column in line))
    cells = [[line.get(column, "") for column in columns] for line in lines]
    return [f"| {' | '.join(line)} |" for line in (columns, ["---"] * len(columns), *cells)]


def _measurements(row: dict, contender: str, record: dict) -> dict[str, str]:
    if reason := row["failed"].get(contender):
        return {"Median, ms": reason if reason == OUT_OF_MEMORY else "failed"}
    result, digits = row["results"][contender], 3 if record["card"] else 1
    median, q1, q3 = (f"{result[key] * 1e3:,.{digits}f}" for key in ("median", "q1", "q3"))
    cells = {"Median, ms": median, "Quartiles, ms": f"{q1} to {q3}"}
    if "floor" in row:
        cells["Floor, ms"] = f"{row['floor']['seconds'] * 1e3:,.{digits}f}"
    if not record["hurry"]:
        cells["Preparation, s"] = f"{result['prepare_seconds']:.2f}"
    memory = "Device peak, MB" if record["device"] == "cuda" else "Peak, MB"
    cells[memory] = f"{peak(result) / 1e6:,.0f}"
    if record["card"]:
        chosen = result["kernels"].items()
        cells["Kernels"] = ", ".join(f"{name}: {'+'.join(routes)}" for name, routes in chosen)
    ratios = [_ratio(ratio) for ratio in row["ratios"] if ratio["contender"] == contender]
    return cells | {"Against the baselines": "; ".join(ratios)}


def _notes(suite: dict) -> list[str]:
    rows = suite["rows"]
    notes = [
        f"Geometric mean of {mean['contender']} against {_ratio(mean)}"
        + (f" ({mean['rows']} of {len(rows)} rows)" if mean["rows"] < len(rows) else "")
        for mean in suite["geometric_means"]
    ]
    notes += [f"Skipped {peer}: {reason}" for peer, reason in suite["skipped"].items()]
    notes += [
        f"{name} failed in {row['graph']} {row['name']}: {reason}"
        for row in rows
        for name, reason in row["failed"].items()
        if reason != OUT_OF_MEMORY
    ]
    results = [result for row in rows for result in row["results"].values()]
    notes += dict.fromkeys(f"Warning: {text}" for r in results for text in r["warnings"])
    if used := {result["partitioner"] for result in results} - {None}:
        notes.append(f"Halograph's blocks were cut by {', '.join(sorted(used))}.")
    if rates := [row["rates"] for row in rows if "rates" in row]:
        flops, moved = (sorted(each[unit] / 1e9 for each in rates) for unit in ("flops", "bytes"))
        notes.append(
            f"The floors use {flops[0]:.0f} to {flops[-1]:.0f} GFLOP/s and {moved[0]:.0f} to "
            f"{moved[-1]:.0f} GB/s, as measured during each row."
        )
    elif any("floor" in row for row in rows):
        notes.append(FLOOR)
    return ["", *(f"- {note}" for note in notes)] if notes else []


def _ratio(ratio: dict) -> str:
    return f"{ratio['baseline']}: {ratio['speedup']:.2f}x speed, {ratio['memory']:.2f}x memory"
