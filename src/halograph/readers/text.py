"""Text tables: CSV, TSV and blank-separated edge lists."""

import codecs
import re
from collections import Counter
from functools import reduce
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from halograph.errors import HalographError
from halograph.readers.columns import INTEGER, matches
from halograph.readers.table import Table

MAX_LINE_BYTES = 16 << 20
MAX_COLUMNS = 100_000

# In order of preference: a file with semicolons may also have a decimal comma on each line.
_SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "blanks"}
_SAMPLE_LINES = 50
_MARKERS = "#%"
_LEADING_COMMENTS = re.compile(rb"(?:[ \t,;]*\n|[ \t]*[#%]+(?:[ \t][^\n]*)?\n)*+")


def read_text(path: Path, data: bytes) -> Table:
    """Split UTF-8 `data` into columns of trimmed strings, without comments and empty rows."""
    data = data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    data += b"" if data.endswith(b"\n") else b"\n"
    _check_text(path, data)
    leading = _LEADING_COMMENTS.match(data)
    assert leading is not None
    comments = [line for line in leading[0].decode().split("\n") if line.strip(" \t,;")]
    body = data[leading.end() :]
    if not body:
        return Table(path, pa.table({}), named=False, lines=np.empty(0, np.int64))

    separator, width = _find_separator(body)
    if width > MAX_COLUMNS:
        raise HalographError(
            f"{path} has {width:,} columns, over the limit of {MAX_COLUMNS:,}. "
            "Put wide features in a list column of a Parquet file."
        )
    if separator == " ":
        body = _single_blanks(body)
    columns, lines = _parse(path, body, separator, width, leading[0].count(b"\n") + 1)
    columns = [pc.utf8_trim_whitespace(column) for column in columns]

    keep = reduce(np.logical_or, (pc.not_equal(column, "").to_numpy() for column in columns))
    commented = _commented(columns[0], keep, separator)
    keep = keep & ~commented
    for row in np.flatnonzero(commented[: keep.argmax()]):
        comments.append(separator.join(column[row].as_py() for column in columns))
    while len(columns) > 1 and not pc.any(pc.not_equal(columns[-1], "")).as_py():
        columns.pop()  # Every line ends in a separator.
    table = pa.table({str(index + 1): column for index, column in enumerate(columns)})
    if not keep.all():
        table, lines = table.filter(keep), lines[keep]

    last = comments[-1].strip().lstrip(_MARKERS) if comments else ""
    names = [name.strip() for name in last.split(separator if separator in ",;|" else None)]
    return Table(path, table, False, lines, comments, names if len(names) == len(columns) else ())


def _check_text(path: Path, data: bytes) -> None:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise HalographError(f"{path} is encoded as UTF-16. Save it as UTF-8.")
    if b"\0" in data:
        raise HalographError(f"{path} is neither UTF-8 text nor Parquet. Save it as one of those.")
    try:
        if not data.isascii():
            data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise HalographError(
            f"{path}, line {line}: byte {data[error.start]:#x} is not UTF-8. Save it as UTF-8."
        ) from None
    start = 0
    while start < len(data):
        end = data.rfind(b"\n", start, start + MAX_LINE_BYTES)
        if end < 0:
            line = data.count(b"\n", 0, start) + 1
            raise HalographError(
                f"{path}, line {line} is longer than {MAX_LINE_BYTES:,} bytes. "
                "Write one edge or node a line."
            )
        start = end + 1


def _find_separator(body: bytes) -> tuple[str, int]:
    """The separator that gives most of the first lines one number of fields, and that number."""
    head = re.sub(rb'"[^"]*"', b"_", body[:MAX_LINE_BYTES].rpartition(b"\n")[0][: 1 << 22])
    matched = islice(re.finditer(rb"[^\n]*[^\s,;][^\n]*", head), _SAMPLE_LINES)
    lines = [match[0].decode(errors="replace") for match in matched]
    lines = [line for line in lines if line.lstrip()[:1] not in _MARKERS] or lines or [""]
    best, most = (",", 1), 0
    for separator in _SEPARATORS:
        widths = Counter(len(line.split(separator.strip(" ") or None)) for line in lines)
        width, count = widths.most_common(1)[0]
        if separator == " " and most and best[0] != "\t":
            break  # The blanks of "a, b" separate nothing.
        if width > 1 and count > most:
            best, most = (separator, width), count
    return best


def _single_blanks(body: bytes) -> bytes:
    body = body.replace(b"\t", b" ")
    while b"  " in body:
        body = body.replace(b"  ", b" ")
    return body.replace(b" \n", b"\n").replace(b"\n ", b"\n").lstrip(b" ")


def _parse(
    path: Path, body: bytes, separator: str, width: int, first_line: int
) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    """The columns, and the line on which each row starts."""
    skipped: list[int] = []
    ragged: list[csv.InvalidRow] = []

    def on_other_width(row: csv.InvalidRow) -> str:
        text = row.text.strip(" \t" + separator)
        if text and (text[0] not in _MARKERS or "\n" in text):
            ragged.append(row)
            return "error"
        skipped.append(row.number - 1)
        return "skip"

    names = [str(index) for index in range(width)]
    quoted = b'"' in body
    try:
        table = csv.read_csv(
            pa.py_buffer(body),
            # Rows have numbers only on one thread.
            csv.ReadOptions(column_names=names, use_threads=False, block_size=MAX_LINE_BYTES),
            csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=quoted,
                ignore_empty_lines=False,
                invalid_row_handler=on_other_width,
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowInvalid as error:
        if not ragged:
            raise HalographError(f"{path} is not a table; is a quote left open? {error}") from None
        row = ragged[0]
        line = first_line + body.count(b"\n", 0, body.find(f"\n{row.text}".encode()) + 1)
        line = max(line, first_line + row.number - 1) if row.number > 1 else first_line
        raise HalographError(
            f"{path}, line {line}: {row.text[:60]!r} has {row.actual_columns} field(s), but other "
            f"lines have {width}, separated by {_SEPARATORS[separator]}. Complete the line, close "
            "its quotes, quote a value that holds the separator, or start a title with '# '."
        ) from None

    columns = table.columns
    records = np.arange(first_line, first_line + len(table) + len(skipped))
    lines = np.delete(records, skipped)
    if quoted:
        breaks = sum(pc.count_substring(column, "\n").to_numpy() for column in columns)
        lines += np.cumsum(breaks) - breaks
        if np.any(breaks) and body.count(b'"') % 2:
            raise HalographError(
                f"{path}, line {lines[np.flatnonzero(breaks)[-1]]}: a quote is never closed."
            )
        if f'{separator} "'.encode() in body:  # Arrow takes a quote after a blank literally.
            columns = [pc.replace_substring_regex(c, r'^ +"([^"]*)" *$', r"\1") for c in columns]
    return columns, lines


def _commented(first: pa.ChunkedArray, filled: np.ndarray, separator: str) -> np.ndarray:
    """The comments that happen to have a field for each column. `#tag` may be an id."""
    marked = reduce(np.logical_or, (pc.starts_with(first, m).to_numpy() for m in _MARKERS))
    marked[0] &= len(first[0].as_py()) > 1 or separator == " "  # A column may be named "#".
    if not marked.any():
        return marked
    others = filled & ~marked
    others[others.argmax()] &= others.sum() == 1  # The first may be a header.
    if others.any() and matches(first, INTEGER)[others].all():
        return marked
    return marked & matches(first, r"[#%]+(\s.*)?") & (separator in " \t")
