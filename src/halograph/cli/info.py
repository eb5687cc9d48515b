"""`halograph info`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

_SHOWN = 8


def info(
    store: Annotated[Path, typer.Argument(help="A store's folder.", metavar="STORE")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    _verify: Annotated[
        bool, typer.Option("--verify", help="Check the checksums, as it does anyway.")
    ] = False,
) -> None:
    """Check every byte of a store, and say what it holds."""
    from halograph.store.format import Store
    from halograph.store.summary import summarize

    opened = Store(store)
    opened.verify()  # Damage would give wrong counts.
    summary = summarize(opened)
    print(
        json.dumps(summary, indent=2, default=str)
        if as_json
        else describe(summary) + _degrees(summary)
    )


def describe(summary: dict[str, Any]) -> str:
    """A store's summary, for people."""
    origin, split = summary["origin"], summary["split"] or summary["edge_split"]
    unit = "" if summary["split"] else " edges"
    columns = origin.get("edge_columns", {}) | origin.get("node_columns", {})
    edges = "{edges:,} ({self_loops:,} self-loops, {duplicate_edges:,} duplicates)"
    rows = [
        ("Store", "{path} ({bytes:,} bytes, {blocks:,} blocks)".format_map(summary)),
        ("Cut by", origin.get("partitioner")),
        ("Nodes", "{nodes:,} ({isolated_nodes:,} isolated)".format_map(summary)),
        ("Edges", edges.format_map(summary) + (", weighted" if summary["weighted"] else "")),
        ("Direction", "directed" if summary["directed"] else "each edge has its reverse"),
        ("Types", summary["edge_types"] and "{edge_types:,} of edges".format_map(summary)),
        ("Features", f"{summary['features']:,}"),
        *(("", line) for line in _describe_encodings(origin.get("encodings", []))),
        ("Labels", _describe_labels(summary)),
        (
            "Split",
            ", ".join(f"{n:,} {name}{unit}" for name, n in split.items()) if split else "none",
        ),
        ("Columns", ", ".join(f"{role} = {name!r}" for role, name in columns.items())),
        *(("Note", note) for note in origin.get("notes", [])),
    ]
    return "\n".join(f"{name:<10}{text}" for name, text in rows if text)


def _describe_encodings(records: list[dict[str, Any]]) -> list[str]:
    """A line for each kind of column."""
    from halograph.importing.columns.encodings import from_json

    groups: dict[str, list[str]] = {}
    for each in from_json(records):
        width = f" ({each.width:,})" if each.width > 1 else ""
        groups.setdefault(each.description, []).append(f"{each.column!r}{width}")
    return [f"{how}: {_some(names, str)}" for how, names in groups.items()]


def _degrees(summary: dict[str, Any]) -> str:
    degree = summary["in_degree"]
    lines = ["\nIn-degree mean {mean:,.1f}, median {median:,g}, largest {max:,}".format_map(degree)]
    for bits, count in enumerate(degree["counts"]):
        span = f"{2 ** (bits - 1):,} to {2**bits - 1:,}" if bits > 1 else str(bits)
        bar = "#" * round(30 * count / max(degree["counts"]))
        lines += [f"{span:>24}{count:>14,} {bar}".rstrip()] * bool(count)
    return "\n".join(lines)


def _describe_labels(summary: dict[str, Any]) -> str:
    if summary["label_kind"] is None:
        return "none"
    what = {"class": "classes", "multilabel": "labels (several a node)", "regression": "target(s)"}
    text = f"{summary['classes']:,} {what[summary['label_kind']]} on {summary['labelled']:,} nodes"
    if summary["label_kind"] == "regression":
        return f"regression, {text}"
    return f"{text}: {_some(summary['label_values'])}" if summary["label_values"] else text


def _some(values: Any, show: Callable[[Any], str] = repr) -> str:
    shown = ", ".join(show(value) for value in list(values)[:_SHOWN])
    return f"{shown} and {len(values) - _SHOWN:,} more" if len(values) > _SHOWN else shown
