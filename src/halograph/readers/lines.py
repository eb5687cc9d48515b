"""Text in any usual encoding and with any line end, as blocks of whole UTF-8 lines."""

import codecs
import io
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from halograph.errors import HalographError
from halograph.readers.unpacking import read_blocks

MAX_LINE_BYTES = 16 << 20
_MARKS: dict[bytes | tuple[bytes, ...], str] = {
    codecs.BOM_UTF8: "utf-8-sig",
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}


class Lines(NamedTuple):
    data: bytes  # Each line ends in a line feed.
    first: int  # The number of the first.
    notes: tuple[str, ...] = ()

    def after(self, count: int) -> "Lines":
        """Without the first `count` bytes."""
        return Lines(self.data[count:], self.first + self.data.count(b"\n", 0, count), self.notes)


def read_lines(path: Path) -> Iterator[Lines]:
    is_plain, is_windows = True, False
    for data, first in _whole_lines(path):
        if b"\0" in data:
            raise HalographError(
                f"{path} is neither text, Parquet nor Arrow. Save it as one of those."
            )
        if data.isascii():
            yield Lines(data, first)
            continue
        try:
            text, start = data.decode(), 0
        except UnicodeDecodeError as error:
            text, start = None, error.start
        has_utf8 = text is not None or not data.decode(errors="ignore").isascii()
        is_windows = is_windows or (is_plain and not has_utf8)
        is_plain = False
        if text is not None and not is_windows:
            yield Lines(data, first)
            continue
        try:
            if is_windows and not has_utf8:
                note = f"{path.name} is not UTF-8, and was read as Windows-1252."
                yield Lines(data.decode("cp1252").encode(), first, (note,))
                continue
        except UnicodeDecodeError as error:
            start = error.start
        line = first + data.count(b"\n", 0, start)
        raise HalographError(
            f"{path}, from line {line}: the text is neither all UTF-8 nor all Windows-1252. "
            "Save it as UTF-8."
        )


def _whole_lines(path: Path) -> Iterator[tuple[bytes, int]]:
    rest, first = b"", 1
    for block in _with_line_feeds(path):
        rest += block
        start = 0
        while (end := rest.rfind(b"\n", start, start + MAX_LINE_BYTES) + 1) > 0:
            start = end
        if len(rest) - start >= MAX_LINE_BYTES:
            line = first + rest.count(b"\n", 0, start)
            raise HalographError(
                f"{path}, line {line} is longer than {MAX_LINE_BYTES:,} bytes. "
                "Write one edge or node a line."
            )
        if start:
            yield rest[:start], first
            rest, first = rest[start:], first + rest.count(b"\n", 0, start)
    if rest := rest.rstrip(b"\x1a"):  # DOS ends a file with this.
        yield rest + b"\n", first


def _with_line_feeds(path: Path) -> Iterator[bytes]:
    blocks = read_blocks(path)
    start = next(blocks, b"")
    encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
    for place, name in ((1, "utf-16-le"), (0, "utf-16-be")):  # Without a mark.
        if not encoding and start[place:8:2] == bytes(4) and all(start[1 - place : 8 : 2]):
            encoding = name
    # Latin-1 leaves each byte as it is.
    decoder = codecs.getincrementaldecoder(encoding or "latin-1")()
    newlines = io.IncrementalNewlineDecoder(decoder, translate=True)
    try:
        for block in chain([start], blocks, [b""]):
            yield newlines.decode(block, not block).encode("utf-8" if encoding else "latin-1")
    except UnicodeError as error:
        raise HalographError(f"{path} is damaged or cut short: {error}") from None
