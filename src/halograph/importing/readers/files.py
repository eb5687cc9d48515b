"""The format of a file, and the rows of a table in one file or in several."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from halograph.base.errors import HalographError
from halograph.importing.readers import typed
from halograph.importing.readers.joining import Joiner
from halograph.importing.readers.lines import read_lines
from halograph.importing.readers.parts import find_parts
from halograph.importing.readers.text import read_text
from halograph.importing.readers.unpacking import inner_suffix, read_blocks
from halograph.importing.tables.decimals import Notation
from halograph.importing.tables.names import names_ends, names_ids
from halograph.importing.tables.table import Table

# By their suffixes, and by how they start. Several would pass for an edge list.
_FORMATS: dict[str, tuple[tuple[str, ...], tuple[bytes, ...]]] = {
    "Parquet": ((".parquet",), (typed.PARQUET,)),
    "an Arrow file": ((), (typed.ARROW_FILE,)),
    "an Arrow stream": ((), (typed.ARROW_STREAM,)),
    "Matrix Market": ((".mtx",), (b"%%MatrixMarket", b"%MatrixMarket")),
    "METIS": ((".graph", ".metis", ".mgraph"), ()),
    "JSON Lines": ((".json", ".jsonl", ".ndjson"), (b'{"',)),
    "NumPy": ((".npy",), (b"\x93NUMPY",)),
    "ORC": ((".orc",), (b"ORC\n", b"ORC\x11")),
    "text in Hadoop's Snappy or LZO": ((".snappy", ".lzo"), ()),
    "Avro": ((".avro",), (b"Obj\1",)),
    "a graph description": ((".gml", ".graphml", ".gexf", ".dot", ".net"), (b"<?xml",)),
    "an archive or a workbook": ((".tar", ".tgz", ".xls"), ()),
    "a pickle": ((".pkl", ".pickle", ".pt"), (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")),
}
_START_BYTES = 1 << 14


def format_of(path: Path) -> str:
    if path.suffix.lower() == ".npz":
        return "NumPy"
    if path.suffix.lower() == ".pt":  # A zip file.
        return "a pickle"
    start = next(read_blocks(path, _START_BYTES), b"").removeprefix(b"\xef\xbb\xbf")
    for name, (_, magics) in _FORMATS.items():
        if start.startswith(magics):
            return name
    return next((name for name, (own, _) in _FORMATS.items() if inner_suffix(path) in own), "text")


def read_parts(
    source: Any, name: str, skip: Any = None, encoding: str | None = None
) -> Iterator[tuple[Table, Iterator[Table]]]:
    """The first rows of each file, and its other rows. Empty text files are passed over.

    `source` is a file, a folder, a pattern, or a table in memory that messages call `name`.
    """
    files = (
        _read_joined(source, skip, encoding)
        if isinstance(source, Path)
        else [typed.read_object(name, source)]
    )
    for tables in files:
        if (first := next(tables, None)) is not None:
            yield first, tables


def _read_joined(source: Path, skip: Any, encoding: str | None) -> Iterator[Iterator[Table]]:
    parts = find_parts(source, skip)
    schemas = [_peek(path, encoding) if len(parts.paths) > 1 else None for path in parts.paths]
    joiner = Joiner(schemas, parts.partitions)
    notation = Notation(
        lambda: ((path, t.data.columns) for path in parts.paths for t in read_file(path, encoding))
    )

    def read(index: int, path: Path) -> Iterator[Table]:
        for table in read_file(path, encoding, joiner.text_width):
            yield replace(joiner.complete(table, index), notation=notation)

    return (read(index, path) for index, path in enumerate(parts.paths))


def _peek(path: Path, encoding: str | None) -> pa.Schema | int | None:
    """A file's columns; or how many, if it is text without a usual header."""
    with suppress(HalographError):  # Reading it will say what is wrong, in its turn.
        match format_of(path):
            case "Parquet":
                return typed.parquet_schema(path)
            case "text":
                start = next(read_lines(path, encoding), None)
                start = start and start._replace(
                    data=start.data[: start.data.find(b"\n", _START_BYTES) + 1 or None]
                )
                if first := next(read_text(path, iter([start] if start else [])), None):
                    row = first.row(0)
                    is_header = names_ends(row) or names_ids(row)
                    return pa.schema(dict.fromkeys(row, pa.null())) if is_header else len(row)
            case _:
                if first := next(read_file(path, encoding), None):
                    columns = zip(first.names, first.data.columns, strict=True)
                    return pa.schema(
                        {n: pa.null() if c.null_count == len(c) else c.type for n, c in columns}
                    )
    return None


def read_file(path: Path, encoding: str | None = None, width: int = 1) -> Iterator[Table]:
    """`width` is that of the other parts, which a text file keeps even in empty columns."""
    match found := format_of(path):
        case "text":
            return read_text(path, read_lines(path, encoding), width)
        case "Parquet":
            return typed.read_parquet(path)
        case "ORC":
            return typed.read_orc(path)
        case "an Arrow file":
            return typed.read_arrow(path, typed.ARROW_FILE)
        case "an Arrow stream":
            return typed.read_arrow(path, typed.ARROW_STREAM)
        case "JSON Lines":
            return typed.read_json_lines(path, read_lines(path, encoding))
    raise HalographError(
        f"{path} is {found}, which is not supported as a table. Save its edges or nodes as CSV or "
        "Parquet, or load it in Python and call `halograph.build`."
    )
