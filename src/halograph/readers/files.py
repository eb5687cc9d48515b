"""Finding the files behind a path, and the reader for each."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from halograph.errors import HalographError
from halograph.readers.parquet import read_parquet
from halograph.readers.table import Table
from halograph.readers.text import read_text

_DECOMPRESSORS: dict[bytes | tuple[bytes, ...], Callable[[bytes], bytes]] = {
    b"\x1f\x8b": gzip.decompress,
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): bz2.decompress,
    b"\xfd7zXZ\0": lzma.decompress,
}
# Several of these would pass for an edge list, and give the wrong graph.
_OTHER_FORMATS = {
    "a Matrix Market file": ((".mtx",), (b"%%MatrixMarket",)),
    "a METIS file": ((".graph", ".metis", ".mgraph"), ()),
    "a bipartite KONECT file": ((), (b"% bip",)),
    "JSON": ((".json", ".jsonl", ".ndjson"), (b'{"',)),
    "a graph description": ((".gml", ".graphml", ".gexf", ".dot", ".net"), (b"<?xml",)),
    "a NumPy array": ((".npy", ".npz"), ()),
    "an archive or a workbook": ((".tar", ".tgz"), (b"PK\3\4",)),
}


def read_parts(path: Path, *, skip: Path | None = None) -> Iterator[Table]:
    """The tables of a file, or of a folder's files in name order. Empty text files give none."""
    for file in _list_parts(path, skip):
        table = _read_file(file)
        if table.named or len(table.data):
            yield table


def _list_parts(path: Path, skip: Path | None) -> list[Path]:
    if not path.exists():
        raise HalographError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    # Spark and Hadoop leave _SUCCESS and .crc files among the parts.
    parts = sorted(part for part in path.iterdir() if not part.name.startswith((".", "_")))
    parts = [part for part in parts if skip is None or part.resolve() != skip.resolve()]
    if not parts:
        raise HalographError(f"The folder {path} has no files to read.")
    for part in parts:
        if not part.is_file():
            raise HalographError(
                f"{part} is not a file, but a folder of parts holds only files. "
                "Name the file or folder with the table itself."
            )
    return parts


def _read_file(path: Path) -> Table:
    data = path.read_bytes()
    for magic, decompress in _DECOMPRESSORS.items():
        if data.startswith(magic):
            try:
                data = decompress(data)
            except (EOFError, OSError, ValueError, lzma.LZMAError, zlib.error) as error:
                raise HalographError(f"{path} is damaged or cut short: {error}") from None
    if data.startswith(b"PAR1\x15") or path.suffix == ".parquet":
        return read_parquet(path, data)
    suffix = (path.with_suffix("") if path.suffix in (".gz", ".bz2", ".xz") else path).suffix
    for name, (suffixes, magics) in _OTHER_FORMATS.items():
        if suffix.lower() in suffixes or data.startswith(magics):
            raise HalographError(
                f"{path} is {name}, which is not supported. Save its edges or nodes as CSV or "
                "Parquet, or load it in Python and call `halograph.build`."
            )
    return read_text(path, data)
