"""Tables whose columns have types: Parquet, ORC, Arrow, JSON Lines, and those in memory."""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.json as pj
import pyarrow.parquet as pq

from halograph.base import progress
from halograph.base.errors import HalographError
from halograph.importing.readers.lines import Lines
from halograph.importing.readers.unpacking import check_expansion, read_blocks
from halograph.importing.tables.dtypes import plain_type
from halograph.importing.tables.table import Table, check_width

PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1\x15", b"ARROW1\0\0", b"\xff\xff\xff\xff"
_VALUES = 1 << 21  # In a batch.
_MAX_DEPTH = 100  # Arrow's JSON reader recurses.
_JSON_STRING = rb'"(?:[^"\\\n]++|\\.)*+"?'


def read_parquet(path: Path) -> Iterator[Table]:
    with _seekable(path, PARQUET[:4], "Parquet") as file:
        parquet = pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
        facts = parquet.metadata
        check_width(path, facts.num_columns)
        groups = [facts.row_group(group) for group in range(facts.num_row_groups)]
        values = sum(g.column(c).num_values for g in groups for c in range(facts.num_columns))
        check_expansion(path, values // 64, path.stat().st_size)  # Runs of zeros take no room.
        words = sum(group.total_byte_size for group in groups) // 8  # Text may be long.
        rows = max(1, _VALUES * facts.num_rows // max(1, values, words))
        batches = parquet.iter_batches(rows, use_threads=False)
        yield from _tables(path, parquet.schema_arrow, batches, facts.num_rows)


def parquet_schema(path: Path) -> pa.Schema:
    with _seekable(path, PARQUET[:4], "Parquet") as file:
        return pq.read_schema(file)


def read_orc(path: Path) -> Iterator[Table]:
    """A stripe at a time, which is some 64 MB on disk."""
    from pyarrow import orc

    with _seekable(path, b"ORC", "ORC") as file:
        reader = orc.ORCFile(file)
        check_expansion(path, reader.nrows * len(reader.schema) // 64, path.stat().st_size)
        stripes = map(reader.read_stripe, range(reader.nstripes))
        yield from _tables(path, reader.schema, stripes, reader.nrows)


def read_arrow(path: Path, magic: bytes) -> Iterator[Table]:
    with _seekable(path, magic, "Arrow") as file:
        if magic == ARROW_STREAM:
            reader = batches = pa.ipc.open_stream(file)
        else:
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        yield from _tables(path, reader.schema, batches, None)


def read_object(name: str, table: Any) -> Iterator[Table]:
    """A pandas DataFrame, or anything that Arrow makes a table of."""
    try:
        table = pa.table(table)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise HalographError(f"{name} is no table with one type a column: {error}") from None
    return _tables(Path(name), table.schema, table.to_batches(), len(table))


def read_json_lines(path: Path, blocks: Iterator[Lines]) -> Iterator[Table]:
    names: list[str] = []
    for block in blocks:
        is_filled = [bool(line.strip()) for line in block.data.split(b"\n")]
        lines = block.first + np.flatnonzero(is_filled)
        if not len(lines):
            continue
        data = _parse_json(path, block.data, lines)
        check_width(path, data.num_columns)
        names = names or data.column_names
        if late := set(data.column_names) - set(names):
            raise HalographError(
                f"{path}, from line {block.first}: the key {min(late)!r} is new. Give the first "
                "line every key, with null where it has no value."
            )
        found = dict(zip(data.column_names, data.columns, strict=True))
        columns = {name: plain_type(found.get(name, pa.nulls(len(data)))) for name in names}
        yield Table(path, pa.table(columns), lines, notes=block.notes)


def _parse_json(path: Path, text: bytes, lines: np.ndarray) -> pa.Table:
    def parse(schema: pa.Schema | None) -> pa.Table:
        reading = pj.ReadOptions(use_threads=False, block_size=len(text) + 1)
        return pj.read_json(pa.BufferReader(text), reading, pj.ParseOptions(schema))

    if b"NaN" in text:  # Python writes it for a gap, though it is no JSON.
        text = re.sub(rb"(%s)|NaN" % _JSON_STRING, lambda found: found[1] or b"null", text)
    marks = np.frombuffer(re.sub(_JSON_STRING + rb'|[^][{}"]++', b"", text), np.uint8)
    place, problem = f"{path}, from line {lines[0]}", "it is nested too deeply"
    try:
        if np.cumsum(np.where(np.isin(marks, list(b"[{")), 1, -1)).max(initial=0) <= _MAX_DEPTH:
            data = parse(None)
            # Arrow takes a string such as 2020-01-01 for a time, which would change an id.
            if times := [f.name for f in data.schema if pa.types.is_timestamp(f.type)]:
                texts = pa.schema(dict.fromkeys(times, pa.string()))
                data = parse(texts).select(data.column_names)
            if len(data) == len(lines) and data.num_columns:
                return data
            problem = "its lines are not one object each"
    except (pa.ArrowException, UnicodeDecodeError) as error:
        problem, _, row = str(error).partition(" in row ")
        index, problem = _first_faulty(text) or (int(row) if row.isdigit() else None, problem)
        place = place if index is None else f"{path}, line {lines[min(index, len(lines) - 1)]}"
    raise HalographError(
        f"{place} is not JSON Lines: {problem.rstrip('.')}. Write one object a line, with one type "
        "for each key, as pandas does with to_json(orient='records', lines=True)."
    )


def _first_faulty(text: bytes) -> tuple[int, str] | None:
    """Among the filled lines, and its fault. Arrow does not say where the syntax is wrong."""
    for index, line in enumerate(filter(bytes.strip, text.split(b"\n"))):
        try:
            json.loads(line.decode())
        except (ValueError, RecursionError):
            return index, f"{line.decode()[:60]!r} is no whole object"
    return None


def _tables(
    path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch], rows: int | None
) -> Iterator[Table]:
    """At least one, so that the columns are known."""

    def table(batch: Any, done: int) -> Table:
        batch.validate(full=True)
        data = pa.table([plain_type(column) for column in batch.columns], names=schema.names)
        rows = range(done + 1, done + 1 + len(data))
        return Table(path, data, rows, unit="row", index=index).with_names(schema.names)

    check_width(path, len(schema))
    index: list[object] = []
    with suppress(ValueError, TypeError, KeyError):  # There may be none, or damaged ones.
        index = [*schema.pandas_metadata["index_columns"]]
    done = 0
    for batch in batches:
        step = max(1, 8 * _VALUES * len(batch) // max(1, batch.nbytes))
        for start in range(0, len(batch), step):
            yield table(batch.slice(start, step), done + start)
        done += len(batch)
        progress.report(f"Reading {path.name}", done, rows)
    if not done:
        yield table(schema.empty_table(), 0)


def _write_temporary(descriptor: int, block: bytes, path: Path) -> None:
    try:  # A buffer of its own, so that closing the file cannot fail a second time.
        with open(descriptor, "wb", closefd=False) as file:
            file.write(block)
    except OSError as error:
        raise HalographError(
            f"Cannot unpack {path} in {tempfile.gettempdir()}: {error.strerror}. Free some space "
            "there, set TMPDIR to another folder, or unpack the file yourself."
        ) from None


@contextmanager
def _seekable(path: Path, magic: bytes, kind: str) -> Iterator[IO[bytes]]:
    with path.open("rb") as file, tempfile.TemporaryFile() as unpacked:
        is_packed = not file.peek(len(magic)).startswith(magic)
        for block in read_blocks(path) if is_packed else []:
            _write_temporary(unpacked.fileno(), block, path)
        os.lseek(unpacked.fileno(), 0, os.SEEK_SET)
        try:
            yield unpacked if is_packed else file
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise HalographError(
                f"{path} is a damaged or unfinished {kind} file: {error}"
            ) from None
