"""What the commands that train have in common: their options, their graph and their report."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from halograph.base.errors import HalographError
from halograph.cli.info import describe
from halograph.cluster import stopping
from halograph.importing.options import ImportOptions
from halograph.runs.settings import RunSettings

if TYPE_CHECKING:
    from halograph.tasks.train import GraphInput

Out = Annotated[
    Path | None,
    typer.Option(help="The run folder. By default a new one under ./runs.", metavar="RUN"),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the run at --out, once this one is done.")
]


def graph_input(
    graph: Path, options: ImportOptions, valid_from: str | None = None, **usual: Any
) -> "GraphInput":
    """A store, or the function that imports one. `usual` are further options for that."""
    from halograph.importing.importer import import_files
    from halograph.store.format import is_store
    from halograph.store.summary import summarize

    def make(path: Path) -> None:
        print(f"Importing {graph}", flush=True)
        with import_progress():
            own = replace(options, **usual)
            imported = import_files(graph, path, own, overwrite=False, valid_from=valid_from)
        # The first line is the store's path, which changes when the run is done.
        print(describe(summarize(imported._store)).partition("\n")[2], end="\n\n", flush=True)

    if not is_store(graph):
        return make
    refuse_reading(options, f"{graph} is a store already")
    return graph


@contextmanager
def import_progress() -> Iterator[None]:
    """A bar on the terminal, if there is one."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    from halograph.base.progress import watcher

    stage = TextColumn("{task.description}", markup=False)
    columns = (stage, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    quiet = not sys.stderr.isatty()
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=quiet) as bar:

        def draw(stage: str, done: int, total: int | None) -> None:
            if not bar.tasks or bar.tasks[0].description != stage:
                for task in bar.task_ids:
                    bar.remove_task(task)
                bar.add_task(stage, total=total)
            bar.update(bar.task_ids[0], completed=done)

        token = watcher.set(draw)
        try:
            yield
        finally:
            watcher.reset(token)


def refuse_reading(options: ImportOptions, reason: str) -> None:
    if flags := options.given_except():
        raise HalographError(
            f"{flags[0]} says how to read files, but {reason}. "
            "Leave it out, or give the file of edges."
        )


def run(
    source: "GraphInput",
    settings: RunSettings,
    out: Path | None,
    overwrite: bool,
    *inputs: Path | None,
    reading: ImportOptions | None = None,
) -> None:
    from halograph.report.page import write_report
    from halograph.report.scores import last_lines
    from halograph.runs.run_folder import fresh_path
    from halograph.tasks.train import train

    if settings.resume and out is None:
        raise HalographError("--resume needs the run's folder. Give it with --out.")
    out = out or fresh_path(settings.model)
    with tidy_exit():
        summary = train(
            source,
            settings,
            out,
            overwrite=overwrite,
            inputs=[*filter(None, inputs)],
            reading=reading,
            finish=write_report,
        )
    if summary is not None:
        print(*last_lines(summary), f"Run folder: {out}", sep="\n")


@contextmanager
def tidy_exit() -> Iterator[None]:
    """Let SIGTERM clear up as Ctrl-C does, and undo what a killed worker left on the terminal."""
    try:
        with stopping.handling(lambda number, _: sys.exit(128 + number)):
            yield
    except BaseException:
        if sys.stdout.isatty():
            from rich.console import Console

            Console().show_cursor()
            print()
        raise
