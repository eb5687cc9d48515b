"""Text in any usual encoding and with any line end, as blocks of whole UTF-8 lines."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from halograph.base.errors import HalographError
from halograph.importing.readers.decoding import as_utf8

MAX_LINE_BYTES = 16 << 20


class Lines(NamedTuple):
    data: bytes  # Each line ends in a line feed.
    first: int  # The number of the first.
    notes: tuple[str, ...] = ()

    def after(self, count: int) -> "Lines":
        """Without the first `count` bytes."""
        return Lines(self.data[count:], self.first + self.data.count(b"\n", 0, count), self.notes)


def read_lines(path: Path, encoding: str | None = None) -> Iterator[Lines]:
    rest, first = b"", 1
    notes: tuple[str, ...] = ()
    for block, notes in as_utf8(path, encoding):
        if b"\0" in block:
            line = first + block.count(b"\n", 0, block.find(b"\0"))
            raise HalographError(
                f"{path} is neither text, Parquet nor Arrow: line {line} has a NUL byte. "
                "Save it as one of those."
            )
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
            yield Lines(rest[:start], first, notes)
            rest, first = rest[start:], first + rest.count(b"\n", 0, start)
    if rest := rest.rstrip(b"\x1a"):  # DOS ends a file with this.
        yield Lines(rest + b"\n", first, notes)
