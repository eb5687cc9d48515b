"""Finding the files behind a path, and the format of each."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from halograph.errors import HalographError
from halograph.readers import typed
from halograph.readers.lines import read_lines
from halograph.readers.table import Table
from halograph.readers.text import read_text
from halograph.readers.unpacking import inner_suffix, read_blocks

# By their suffixes, and by how they start. Several would pass for an edge list.
_FORMATS: dict[str, tuple[tuple[str, ...], tuple[bytes, ...]]] = {
    "Parquet": ((".parquet",), (typed.PARQUET,)),
    "an Arrow file": ((), (typed.ARROW_FILE,)),
    "an Arrow stream": ((), (typed.ARROW_STREAM,)),
    "Matrix Market": ((".mtx",), (b"%%MatrixMarket", b"%MatrixMarket")),
    "METIS": ((".graph", ".metis", ".mgraph"), ()),
    "JSON Lines": ((".json", ".jsonl", ".ndjson"), (b'{"',)),
    "NumPy": ((".npy",), (b"\x93NUMPY",)),
    "a graph description": ((".gml", ".graphml", ".gexf", ".dot", ".net"), (b"<?xml",)),
    "an archive or a workbook": ((".tar", ".tgz", ".xls"), ()),
    "a pickle": ((".pkl", ".pickle", ".pt"), (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")),
}


def format_of(path: Path) -> str:
    if path.suffix.lower() == ".npz":
        return "NumPy"
    if path.suffix.lower() == ".pt":  # A zip file.
        return "a pickle"
    start = next(read_blocks(path), b"").removeprefix(b"\xef\xbb\xbf")
    for name, (_, magics) in _FORMATS.items():
        if start.startswith(magics):
            return name
    return next((name for name, (own, _) in _FORMATS.items() if inner_suffix(path) in own), "text")


def read_parts(source: Any, name: str, skip: Any = None) -> Iterator[tuple[Table, Iterator[Table]]]:
    """The first rows of each file, and its other rows. Empty text files are passed over.

    `source` is a file, a folder, a pattern, or a table in memory that messages call `name`.
    """
    is_path = isinstance(source, Path)
    files = (
        map(read_file, list_parts(source, skip)) if is_path else [typed.read_object(name, source)]
    )
    for tables in files:
        if (first := next(tables, None)) is not None:
            yield first, tables


def read_file(path: Path) -> Iterator[Table]:
    match found := format_of(path):
        case "text":
            return read_text(path, read_lines(path))
        case "Parquet":
            return typed.read_parquet(path)
        case "an Arrow file":
            return typed.read_arrow(path, typed.ARROW_FILE)
        case "an Arrow stream":
            return typed.read_arrow(path, typed.ARROW_STREAM)
        case "JSON Lines":
            return typed.read_json_lines(path, read_lines(path))
    raise HalographError(
        f"{path} is {found}, which is not supported as a table. Save its edges or nodes as CSV or "
        "Parquet, or load it in Python and call `halograph.build`."
    )


def list_parts(path: Path, skip: Any = None) -> list[Path]:
    """In name order."""
    if path.is_file():
        return [path]
    if path.is_dir():  # Spark and Hadoop leave _SUCCESS and .crc files among the parts.
        parts = [part for part in path.iterdir() if not part.name.startswith((".", "_"))]
    elif not (parts := [*map(Path, glob.glob(str(path), recursive=True))]):  # noqa: PTH207
        is_pattern = re.search(r"[*?]", str(path))
        raise HalographError(f"{path} {'matches no file' if is_pattern else 'does not exist'}.")
    skipped = skip.resolve() if isinstance(skip, Path) else None
    if not (parts := sorted(part for part in parts if part.resolve() != skipped)):
        raise HalographError(f"The folder {path} has no files to read.")
    for part in parts:
        if not part.is_file():
            raise HalographError(
                f"{part} is not a file, but a folder of parts holds only files. Name the file or "
                "folder with the table itself, or give a pattern such as 'edges/*/*.parquet'."
            )
    return parts
