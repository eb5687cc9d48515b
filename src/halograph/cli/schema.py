"""`halograph schema`."""

from pathlib import Path
from typing import Annotated

import typer

from halograph.base.errors import HalographError


def schema(
    folder: Annotated[Path, typer.Argument(help="A folder of tables.", metavar="FOLDER")],
    out: Annotated[
        Path | None,
        typer.Option(help="Write it to this new file, with relative paths.", metavar="FILE"),
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option(help="That of text files. By default it is detected.", metavar="NAME"),
    ] = None,
) -> None:
    """Draft a schema of a folder's tables: their ids, foreign keys and times."""
    from halograph.base import atomic
    from halograph.importing.drafting.draft import DOUBT, draft

    if out is None:
        print(draft(folder, None, encoding), end="")
        return
    if out.exists():
        raise HalographError(f"{out} exists, and may hold your edits. Choose another --out.")
    text = draft(folder, out.parent, encoding)
    with atomic.replacing(out) as file:
        file.write(text.encode())
    doubts = sum(line.startswith(DOUBT) for line in text.splitlines())
    print(f"Schema: {out}, with {doubts} {'line' if doubts == 1 else 'lines'} to check.")
