"""`halograph report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(run: Annotated[Path, typer.Argument(help="A run's folder.", metavar="RUN")]) -> None:
    """Write RUN/report.html again, or for a run that is unfinished."""
    from halograph.report.page import write_report
    from halograph.runs import run_folder
    from halograph.runs.snapshot import Snapshot

    summary = None
    if run_folder.is_finished(run) or not (run / run_folder.UNFINISHED).is_file():
        summary = (snapshot := Snapshot(run)).summary
        for name in (run_folder.METRICS, run_folder.PREDICTIONS):
            snapshot.verify(name)
    print(write_report(run, summary))
    print(f"Report: {run / run_folder.REPORT}")
