"""JSON Lines: one object a line, with a key for each column."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.json as pj

from halograph.base.errors import HalographError
from halograph.importing.readers.protocol import File
from halograph.importing.tables.dtypes import plain_type
from halograph.importing.tables.table import Table, check_width

_MAX_DEPTH = 100  # Arrow's JSON reader recurses.
_JSON_STRING = rb'"(?:[^"\\\n]++|\\.)*+"?'


def read(file: File) -> Iterator[Table]:
    names: list[str] = []
    for block in file.lines():
        is_filled = [bool(line.strip()) for line in block.data.split(b"\n")]
        lines = block.first + np.flatnonzero(is_filled)
        if not len(lines):
            continue
        data = _parse(file.path, block.data, lines)
        check_width(file.path, data.num_columns)
        names = names or data.column_names
        if late := set(data.column_names) - set(names):
            raise HalographError(
                f"{file.path}, from line {block.first}: the key {min(late)!r} is new. Give the "
                "first line every key, with null where it has no value."
            )
        found = dict(zip(data.column_names, data.columns, strict=True))
        columns = {name: plain_type(found.get(name, pa.nulls(len(data)))) for name in names}
        yield Table(file.path, pa.table(columns), lines, notes=block.notes)


def _parse(path: Path, text: bytes, lines: np.ndarray) -> pa.Table:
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
