"""How warehouses, databases and R write text, where that differs from plain CSV."""

import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from halograph.importing.readers.lines import Lines

HIVE = "\x01"
NULL = r"\N"
# What a database's shell or a chat prints around a table.
DECORATION = re.compile(r"```\w*|\\\.|\(\d+ rows?\)|-{3,}(\+-+)+")

_SAMPLE_BYTES = 1 << 18
_ESCAPES = {"t": "\t", "n": "\n", "r": "\r", "b": "\b", "f": "\f", "v": "\v"}
_ONLY_ESCAPES = re.compile(rb"(?:[^\\]++|\\[\\tnrbfvN.\t\n])*+")
_SHOWS_ESCAPES = re.compile(rb"\\\\|(?<![^\t\n])\\N[\t\n]")
# Text in which each quote opens or closes a field, by how a quote within a field is written.
_FIELDS = rb'(?:[^"]++|(?<![^\t\n,;| ])"(?:%s)*+"(?=[\t\n,;| ]))*+'
_DOUBLED_QUOTES = re.compile(_FIELDS % rb'[^"]++|""')
_ESCAPED_QUOTES = re.compile(_FIELDS % rb'[^"\\]++|\\.', re.DOTALL)
_QUOTED = rb'"(?:[^"]++|"")*+"'
_QUOTED_HEADER = re.compile(rb"(?:%s[\t,; ])*+%s\n" % (_QUOTED, _QUOTED))
_BARE_WORD = re.compile(rb"(?!(?:NA|NaN|Inf|TRUE|FALSE|e)\b)(?<![A-Za-z])[A-Za-z\x80-\xff]")


class Backslashes:
    """What they mean in a file: Spark and R escape quotes with them, and databases tabs.

    Elsewhere, as in `C:\\new`, they are text. So they escape only once the file has shown it.
    """

    def __init__(self) -> None:
        self._escape_quotes = self._escape_tabs = self._are_text = False

    def standard(self, blocks: Iterator[Lines]) -> Iterator[Lines]:
        """With doubled quotes for escaped ones, and a line for each row of a database."""
        held = b""
        for block in blocks:
            data, held = held + block.data, b""
            if b"\\" in data:
                self._judge(data)
                if self._escape_quotes:
                    data = _translated(data, {b'"': b'""', b"\\": b"\\"})
                elif self._escape_tabs:  # MySQL leaves the tab or the line feed itself.
                    data = _translated(data, {b"\t": rb"\t", b"\n": rb"\n", b"\\": rb"\\"})
                    end = data.rfind(b"\n") + 1
                    data, held = data[:end], data[end:]
            if data:
                yield block._replace(data=data)
        if held:
            yield block._replace(data=held + b"\n")

    def unescaped(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        if not self._escape_tabs:
            return column
        column = pc.replace_substring(column, "\\\\", "\0")  # No text has a NUL.
        for letter, character in _ESCAPES.items():
            column = pc.replace_substring(column, f"\\{letter}", character)
        return pc.replace_substring(column, "\0", "\\")

    def _judge(self, data: bytes) -> None:
        if self._escape_quotes or self._escape_tabs:
            return
        if b'\\"' in data:
            escaped, doubled = (_reach(each, data) for each in (_ESCAPED_QUOTES, _DOUBLED_QUOTES))
            self._escape_quotes = escaped > doubled
        self._are_text = self._are_text or not _ONLY_ESCAPES.fullmatch(data)
        if not self._are_text and b"\t" in data[: data.find(b"\n")]:
            self._escape_tabs = bool(_SHOWS_ESCAPES.search(data))


def null_markers(start: bytes) -> list[str]:
    """What stands for no value unless it is quoted. R quotes every name and string, but not NA."""
    if not _QUOTED_HEADER.match(start):
        return [NULL]
    bare = re.sub(_QUOTED + rb'|"[^"]*+\Z', b"", start[:_SAMPLE_BYTES])
    bare = bare[: bare.rfind(b"\n")]
    return [NULL] if _BARE_WORD.search(bare) else [NULL, "NA"]


def has_row_names(start: bytes, firsts: list[str], separator: str, is_usual: bool) -> bool:
    """Whether a header that is one field short is R's, which has no name for the rows' names.

    `firsts` are the first fields of some rows, and `is_usual` tells of the header's names.
    """
    if header := _QUOTED_HEADER.match(start):
        return start.startswith(b'"', header.end())
    # Without quotes, it may as well be a title, or lack the name of its last column.
    if firsts == [str(row + 1) for row in range(len(firsts))]:
        return separator == "\t" or (separator == " " and is_usual)
    return separator == "\t" and not is_usual and len(set(firsts)) == len(firsts)


def _translated(data: bytes, escapes: dict[bytes, bytes]) -> bytes:
    return re.sub(rb"(?s)\\(.)", lambda found: escapes.get(found[1], found[0]), data)


def _reach(pattern: re.Pattern[bytes], data: bytes) -> int:
    found = pattern.match(data)
    return found.end() if found else 0
