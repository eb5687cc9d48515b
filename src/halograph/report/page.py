"""report.html, which holds its plotting library and may fetch nothing."""

import json
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path

import pyarrow.parquet as pq

from halograph.base.atomic import replacing
from halograph.report.bottleneck import bottleneck
from halograph.report.figures import figures
from halograph.report.scores import remarks, scored_splits, shown
from halograph.runs import run_folder
from halograph.runs.history import read_epochs
from halograph.runs.summary import Summary

_ROWS = 10
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none';
 script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:">
<title>{title}</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; color: #222; max-width: 72rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere }}
main {{ display: grid; gap: 0 2rem;
  grid-template-columns: repeat(auto-fit, minmax(min(28rem, 100%), 1fr)) }}
section {{ min-width: 0 }}
h2 {{ font-size: 1.1rem; margin-bottom: 0 }}
table {{ border-collapse: collapse; width: 100% }}
th, td {{ text-align: left; padding: .2rem 1rem .2rem 0; border-bottom: 1px solid #ddd }}
</style>
<h1>{title}</h1>
<p>{overview}</p>
{remarks}
<p><strong>{verdict}</strong></p>
<main>{sections}</main>
<p>Transfers run in the background, so they overlap computing and waiting.</p>
<script>{library}</script>
<script>{figures}.forEach((figure, n) => Plotly.newPlot("figure" + n, figure))</script>
</html>
"""


def write_report(run: Path, summary: Summary | None) -> str:
    """Returns its sentence on the bottleneck. An unfinished run has no summary."""
    epochs = read_epochs(run)
    headings, drawn = zip(*figures(epochs), strict=True)
    sections = {heading: f'<div id="figure{n}"></div>' for n, heading in enumerate(headings)}
    title, overview = "An unfinished run", f"{len(epochs):,} epochs so far."
    if summary is not None:
        title, overview = f"{summary.settings['model']}: a Halograph run", _overview(summary)
        sections = _scores(summary) | sections | _tables(run, summary)
    said = remarks(summary) if summary else []
    page = _PAGE.format(
        title=escape(title),
        overview=escape(overview),
        remarks="".join(f"<p><strong>{escape(remark)}</strong></p>" for remark in said),
        verdict=(verdict := bottleneck(epochs)),
        sections="".join(f"<section><h2>{h}</h2>{body}</section>" for h, body in sections.items()),
        library=(files("plotly") / "package_data/plotly.min.js").read_text("utf-8"),
        figures=json.dumps(drawn),
    )
    with replacing(run / run_folder.REPORT) as file:
        file.write(page.encode())
    return verdict


def _overview(summary: Summary) -> str:
    by_split = {"train": summary.train, "valid": summary.valid, "test": summary.test}
    scores = [f"{score:.4f} on {name}" for name, score in by_split.items() if score is not None]
    scored = f"The {summary.metric} is {', '.join(scores)}." if scores else ""
    return (
        f"{summary.graph['nodes']:,} nodes and {summary.graph['edges']:,} edges. "
        f"{summary.epochs:,} epochs in {summary.seconds:,.1f} s, "
        f"kept from epoch {summary.best_epoch:,}. {scored}"
    )


def _scores(summary: Summary) -> dict[str, str]:
    if not (scored := scored_splits(summary)):
        return {}
    names = [*dict.fromkeys(name for own in scored.values() for name in own)]
    rows = [
        [name, *(shown(own[name]) if name in own else "" for own in scored.values())]
        for name in names
    ]
    tables = {"Scores": _table(["", *scored], rows)}
    if summary.baselines:
        compared = {"this run": summary.test} | summary.baselines
        rows = [[name, shown(score)] for name, score in compared.items()]
        tables["Baselines"] = _table(["", f"test {summary.metric}"], rows)
    return tables


def _tables(run: Path, summary: Summary) -> dict[str, str]:
    tables = {}
    if (run / run_folder.PREDICTIONS).is_file():
        with pq.ParquetFile(run / run_folder.PREDICTIONS, buffer_size=2**16) as file:
            names = [name for name in file.schema_arrow.names if name != "probabilities"]
            rows = next(file.iter_batches(_ROWS, columns=names)).to_pylist()
        tables["The first predictions"] = _table(names, (row.values() for row in rows))
    settings = [pair for pair in summary.settings.items() if pair[1] is not None]
    return tables | {"Settings": _table(["option", "value"], settings)}


def _table(names: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    def row(tag: str, values: Iterable[object]) -> str:
        texts = (
            f"{v:.4g}" if isinstance(v, float) else "" if v is None else str(v) for v in values
        )
        return "<tr>" + "".join(f"<{tag}>{escape(text[:200])}</{tag}>" for text in texts) + "</tr>"

    return f"<table>{row('th', names)}{''.join(row('td', values) for values in rows)}</table>"
