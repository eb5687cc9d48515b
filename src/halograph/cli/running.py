"""What the commands that train have in common: their options, their graph and their report."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from rich.console import Console

from halograph.cli.info import describe
from halograph.cluster.job import DEVICES
from halograph.errors import HalographError
from halograph.tasks.settings import RunSettings

if TYPE_CHECKING:
    from halograph.store.importing import ImportOptions
    from halograph.tasks.train import Origin

T = TypeVar("T")


def option(panel: str, text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel)


Out = Annotated[
    Path | None,
    typer.Option(help="The run folder. By default a new one under ./runs.", metavar="RUN"),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the run at --out, once this one is done.")
]
Seed = Annotated[int, option("Training", "For first weights, all draws and a drawn split.")]
WarmStart = Annotated[
    str | None,
    option("Training", "Start learnt vectors from an earlier run's, by id.", metavar="RUN|FILE"),
]
Workers = Annotated[
    int | None, option("Hardware", "Processes on all machines. By default 1, or torchrun's.")
]
Threads = Annotated[
    int | None, option("Hardware", "For each worker. By default its share of the cores.")
]
Device = Annotated[str, option("Hardware", "Where to compute.", metavar="|".join(DEVICES))]
Storage = Annotated[
    str, option("Hardware", "Where learnt vectors are kept.", metavar="host|device|FOLDER")
]


def from_options(kind: type[T], given: dict[str, Any]) -> T:
    """A dataclass, from the options that have its fields' names."""
    names = (field.name for field in fields(kind))  # type: ignore[arg-type]
    return kind(**{name: given[name] for name in names if name in given})


def origin_of(graph: Path, options: "ImportOptions", **usual: Any) -> "Origin":
    """A store, or the function that imports one. `usual` are further options for that."""
    from halograph.store.importing import import_files, is_store
    from halograph.store.summary import summarize

    def make(path: Path) -> None:
        print(f"Importing {graph}", flush=True)
        with import_progress():
            imported = import_files(graph, path, replace(options, **usual), overwrite=False)
        # The first line is the store's path, which changes when the run is done.
        print(describe(summarize(imported._store)).partition("\n")[2], end="\n\n", flush=True)

    if not is_store(graph):
        return make
    refuse_reading(options, f"{graph} is a store already")
    return graph


@contextmanager
def import_progress() -> Iterator[None]:
    """A bar on the terminal, if there is one."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    from halograph.readers.progress import watcher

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


def refuse_reading(options: "ImportOptions", reason: str) -> None:
    if flags := options.given(*(field.name for field in fields(options))):
        raise HalographError(
            f"{flags[0]} says how to read files, but {reason}. "
            "Leave it out, or give the file of edges."
        )


def run(
    origin: "Origin", settings: RunSettings, out: Path, overwrite: bool, *inputs: Path | None
) -> None:
    from halograph.tasks.train import leads, train

    if not leads():
        train(origin, settings, Path())
        return
    with tidy_exit():
        summary = train(origin, settings, out, overwrite=overwrite, inputs=[*filter(None, inputs)])
    assert summary is not None
    _print_result(summary, out)


@contextmanager
def tidy_exit() -> Iterator[None]:
    """Let SIGTERM clear up as Ctrl-C does, and undo what a killed worker left on the terminal."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except BaseException:
        if sys.stdout.isatty():
            Console().show_cursor()
            print()
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)


def _print_result(summary: dict[str, Any], out: Path) -> None:
    seconds = summary["seconds"] + summary["balancing_seconds"]
    print(
        f"Trained {summary['epochs']} epochs in {seconds:.1f} s, "
        f"and kept the weights of epoch {summary['best_epoch']}."
    )
    for name, split in summary["splits"].items():
        if summary[name] is None:
            if summary["task"] != "embed":
                print(f"{name:<5}  no {'edges' if 'edges' in split else 'labelled nodes'}")
            continue
        figures = {summary["metric"]: summary[name]} | split
        shown = (f"{k} {v:#.4g}" for k, v in figures.items() if k not in ("nodes", "edges", "loss"))
        print(f"{name:<5}  {'  '.join(shown)}")
    print(f"Run folder: {out}")
