"""The charts, as Plotly's JSON. It reads markup in its labels, so no user's text goes in."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from halograph.report.bottleneck import phases, seconds
from halograph.runs.history import KINDS_OF_TIME, Epoch

Figure = dict[str, Any]
_MOST_POINTS = 2000


def figures(epochs: list[Epoch]) -> Iterator[tuple[str, Figure]]:
    """Each with its heading."""
    shown = epochs[:: -(-len(epochs) // _MOST_POINTS)]
    validated = [epoch for epoch in epochs if epoch.valid is not None]
    validated = validated[:: len(validated) // _MOST_POINTS + 1]
    curves = [_curve("training", {epoch.epoch: epoch.loss for epoch in shown})]
    if validated:
        curves.append(_curve("validation", {epoch.epoch: epoch.valid_loss for epoch in validated}))
    yield "Loss", _figure(curves, "Epoch", "Loss")
    if validated:
        curve = _curve("valid", {epoch.epoch: epoch.valid for epoch in validated})
        yield "Validation metric", _figure([curve], "Epoch", "Metric")

    workers = [*map(str, range(len(epochs[-1].busy)))]  # An axis of categories needs them all.
    parts = {name: seconds(own) for name, own in phases(epochs).items()}
    most = 1100 * max(each.max() for spent in parts.values() for each in spent.values())
    for name, spent in parts.items():
        bar = {"type": "bar", "x": workers}
        bars = [bar | {"name": kind, "y": (1000 * spent[kind]).tolist()} for kind in KINDS_OF_TIME]
        figure = _figure(bars, "Worker", "Milliseconds an epoch")
        figure["layout"]["xaxis"]["type"] = "category"
        figure["layout"]["yaxis"]["range"] = [0, most]
        yield f"Time: {name.lower()}", figure

    if len(sent := epochs[-1].sent) > 1:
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

    lines = []
    for worker in range(max(len(epoch.memory) for epoch in shown)):
        own = {e.epoch: e.memory[worker] / 1e6 for e in shown if worker < len(e.memory)}
        lines.append(_curve(f"worker {worker}", own))
    if lines:
        figure = _figure(lines, "Epoch", "MB at its end")
        figure["layout"]["yaxis"]["rangemode"] = "tozero"
        yield "Memory", figure


def _curve(name: str, by_epoch: Mapping[int, float | None]) -> Figure:
    return {"name": name, "x": [*by_epoch], "y": [*by_epoch.values()]}


def _figure(data: list[Figure], x: str, y: str) -> Figure:
    layout = {
        "xaxis": {"title": {"text": x}},
        "yaxis": {"title": {"text": y}},
        "margin": {"t": 30, "r": 10, "b": 50, "l": 65},
        "legend": {"orientation": "h", "y": 1, "yanchor": "bottom"},
        "height": 320,
    }
    return {"data": data, "layout": layout, "config": {"responsive": True, "displayModeBar": False}}
