"""A record of measurements as Markdown."""

COLUMNS = (
    "Graph",
    "Row",
    "Contender",
    "Median, ms",
    "Quartiles, ms",
    "Preparation, s",
    "Peak, MB",
    "Against the baselines",
)


def render(record: dict) -> str:
    machine = record["machine"]
    lines = [
        f"{machine['cpu']}, {machine['cores']} cores, {machine['memory_bytes'] / 1e9:.0f} GB. "
        f"{record['rounds']} interleaved rounds after {record['warmup']} of warm-up.",
        "",
    ]
    for name, graph in record["graphs"].items():
        lines.append(f"- {name}: {graph['nodes']:,} nodes, {graph['edges']:,} edges")
    for name, suite in record["suites"].items():
        lines += ["", f"## {name}", "", _cells(*COLUMNS), _cells(*["---"] * len(COLUMNS))]
        lines += [_line(row, contender) for row in suite["rows"] for contender in row["results"]]
        notes = [
            f"- Geometric mean of {ratio['contender']} against {_ratio(ratio)}"
            for ratio in suite["geometric_means"]
        ]
        notes += [f"- Skipped {peer}: {reason}" for peer, reason in suite["skipped"].items()]
        lines += ["", *notes] if notes else []
    return "\n".join(lines)


def _line(row: dict, contender: str) -> str:
    result = row["results"][contender]
    return _cells(
        row["graph"],
        row["name"],
        contender,
        f"{result['median'] * 1e3:,.1f}",
        f"{result['q1'] * 1e3:,.1f} to {result['q3'] * 1e3:,.1f}",
        f"{result['prepare_seconds']:.2f}",
        f"{result['peak_bytes'] / 1e6:,.0f}",
        "; ".join(_ratio(ratio) for ratio in row["ratios"] if ratio["contender"] == contender),
    )


def _ratio(ratio: dict) -> str:
    return f"{ratio['baseline']}: {ratio['speedup']:.2f}x speed, {ratio['memory']:.2f}x memory"


def _cells(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
