"""`halograph report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(run: Annotated[Path, typer.Argument(help="A run's folder.", metavar="RUN")]) -> None:
    """Write RUN/report.html again, or for a run that is unfinished."""
    from halograph.report.page import write_report
    from halograph.tasks import run_folder
    from halograph.tasks.snapshot import Snapshot

    is_begun = (run / run_folder.UNFINISHED).is_file()
    summary = run_folder.read_summary(run) if is_begun else Snapshot(run).summary
    print(write_report(run, summary))
    print(f"Report: {run / run_folder.REPORT}")
