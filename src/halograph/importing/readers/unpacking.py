"""A file's bytes, a block at a time, unpacked if they are compressed."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import IO

import pyarrow as pa

from halograph.base import progress
from halograph.base.errors import HalographError

BLOCK_BYTES = 4 << 20
MAX_EXPANSION = 500
FREE_EXPANSION_BYTES = 64 << 20
SUFFIXES = (".gz", ".gzip", ".deflate", ".bz2", ".xz", ".zst", ".lz4", ".zip")
_ARROW_CODECS = {
    "gzip": (b"\x1f\x8b", b"\x78\x9c"),  # The second is Hadoop's .deflate.
    "bz2": tuple(b"BZh%d1AY&SY" % n for n in range(1, 10)),
    "zstd": (b"\x28\xb5\x2f\xfd",),
    "lz4": (b"\x04\x22\x4d\x18",),
}


def _only_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [n for n in archive.namelist() if not n.endswith("/") and not n.startswith("__MACOSX")]
    if len(names) != 1:
        raise HalographError(
            f"{file.name} is an archive or a workbook of {len(names)} files, which is not "
            "supported. Unpack it, or save the sheet as CSV."
        )
    return archive.open(names[0])


def _unpacked(file: BufferedReader) -> IO[bytes]:
    start = file.peek(16)
    for codec, magic in _ARROW_CODECS.items():
        if start.startswith(magic):
            return pa.CompressedInputStream(file, codec)
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(file)
    return _only_member(file) if start.startswith(b"PK\3\4") else file


def read_blocks(path: Path, block_bytes: int | None = None) -> Iterator[bytes]:
    size, total = path.stat().st_size, 0
    with path.open("rb") as file, unpacking(path):
        stream = _unpacked(file)
        while block := stream.read(block_bytes or BLOCK_BYTES):
            total += len(block)
            check_expansion(path, total, file.tell())
            progress.report(f"Reading {path.name}", file.tell(), size)
            yield block


def check_expansion(path: Path, unpacked: int, packed: int) -> None:
    if unpacked > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * packed):
        raise HalographError(
            f"{path} unpacks to over {MAX_EXPANSION} times its size, which is the limit. If it is "
            "what you expect, save it uncompressed."
        )


@contextmanager
def unpacking(path: Path) -> Iterator[None]:
    """Name the file in whatever an unpacker raises."""
    faults = (EOFError, OSError, RuntimeError, ValueError, lzma.LZMAError, zlib.error)
    try:
        yield
    except (*faults, zipfile.BadZipFile) as error:
        if isinstance(error, HalographError) or getattr(error, "errno", None):
            raise
        raise HalographError(f"{path} is damaged or cut short: {error}") from None


def inner_suffix(path: Path) -> str:
    """`.csv` for `edges.CSV.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in SUFFIXES else path).suffix.lower()
