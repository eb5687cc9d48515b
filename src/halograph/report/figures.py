"""The charts, as Plotly's JSON. It reads markup in its labels, so no user's text goes in."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from halograph.report.history import KINDS, Epochs, phases, seconds

Figure = dict[str, Any]
_MOST_POINTS = 2000


def figures(epochs: Epochs) -> Iterator[tuple[str, Figure]]:
    """Each with its heading."""
    shown = epochs[:: -(-len(epochs) // _MOST_POINTS)]
    validated = [epoch for epoch in epochs if epoch["valid"] is not None]
    validated = validated[:: len(validated) // _MOST_POINTS + 1]
    curves = [_curve("training", shown, "loss"), _curve("validation", validated, "valid_loss")]
    yield "Loss", _figure(curves[: 1 + bool(validated)], "Epoch", "Loss")
    if validated:
        yield "Validation metric", _figure([_curve("valid", validated, "valid")], "Epoch", "Metric")

    workers = [*map(str, range(len(epochs[-1]["busy"])))]  # An axis of categories needs them all.
    parts = {name: seconds(own) for name, own in phases(epochs).items()}
    most = 1100 * max(each.max() for spent in parts.values() for each in spent.values())
    for name, spent in parts.items():
        bar = {"type": "bar", "x": workers}
        bars = [bar | {"name": kind, "y": (1000 * spent[kind]).tolist()} for kind in KINDS]
        figure = _figure(bars, "Worker", "Milliseconds an epoch")
        figure["layout"]["xaxis"]["type"], figure["layout"]["yaxis"]["range"] = (
            "category",
            [0, most],
        )
        yield f"Time: {name.lower()}", figure

    if len(sent := epochs[-1].get("sent", [])) > 1:
        cells = {"type": "heatmap", "z": (np.array(sent) / 1e6).tolist(), "zmin": 0}
        cells |= {
            "x": workers,
            "y": workers,
            "colorscale": [[0, "#f3f6fb"], [1, "#1f77b4"]],
            "colorbar": {"title": {"text": "MB"}},
        }
        figure = _figure([cells], "To worker", "From worker")
        for axis in ("xaxis", "yaxis"):
            figure["layout"][axis]["type"] = "category"
        yield "Rows sent in the last epoch", figure

    measured = [epoch for epoch in shown if "memory" in epoch]
    lines = []
    for worker in range(max((len(epoch["memory"]) for epoch in measured), default=0)):
        own = [e | {"MB": e["memory"][worker] / 1e6} for e in measured if worker < len(e["memory"])]
        lines.append(_curve(f"worker {worker}", own, "MB"))
    if lines:
        figure = _figure(lines, "Epoch", "MB at its end")
        figure["layout"]["yaxis"]["rangemode"] = "tozero"
        yield "Memory", figure


def _curve(name: str, epochs: Epochs, key: str) -> Figure:
    return {"name": name, "x": [e["epoch"] for e in epochs], "y": [e[key] for e in epochs]}


def _figure(data: list[Figure], x: str, y: str) -> Figure:
    layout = {
        "xaxis": {"title": {"text": x}},
        "yaxis": {"title": {"text": y}},
        "margin": {"t": 30, "r": 10, "b": 50, "l": 65},
        "legend": {"orientation": "h", "y": 1, "yanchor": "bottom"},
        "height": 320,
    }
    return {"data": data, "layout": layout, "config": {"responsive": True, "displayModeBar": False}}
