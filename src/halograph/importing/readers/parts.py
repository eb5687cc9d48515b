"""Finding the files of a table behind a path, and what their partition folders say."""

import glob
import re
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from pyarrow import fs

from halograph.base.errors import HalographError
from halograph.importing.readers import table_formats
from halograph.importing.tables.ids import as_integers
from halograph.importing.tables.table import Source

_HIDDEN = (".", "_")  # Spark and Hadoop leave _SUCCESS, _temporary/ and .crc files among the parts.
_PARTITION = re.compile(r"([^=]+)=.*")
_HEADER = re.compile(r"(?i)(?<![a-z])headers?(?![a-z])")


class Parts(NamedTuple):
    paths: list[Path]
    partitions: dict[str, pa.Array]  # Each key of folders such as `split=train`: a value a path.


def find_parts(path: Path, skip: Source | None = None) -> Parts:
    """In name order, but a file named as a header comes first. `skip` may be a path."""
    if table_formats.is_delta(path):
        return Parts(*table_formats.delta_parts(path))
    base = path if path.exists() else fixed_part(path)
    paths = [path] if path.is_file() else _files_in(path, base, skip)
    folders = {part.absolute().parent for part in paths if part.suffix in table_formats.SUFFIXES}
    table_formats.refuse_within(
        fs.LocalFileSystem(), folders | {base.absolute()} - {path.absolute()}
    )
    return Parts(paths, _partitions(paths, base))


def is_partition(folder: Path) -> bool:
    return bool(_PARTITION.fullmatch(folder.name)) and folder.is_dir()


def fixed_part(pattern: Path) -> Path:
    """Its start, up to the first name with a wildcard."""
    return Path(*takewhile(lambda name: not re.search(r"[*?[]", name), pattern.parts))


def _files_in(path: Path, base: Path, skip: Source | None) -> list[Path]:
    listed = [Path(name) for name in str(path).split(",")]
    if path.is_dir():
        table_formats.refuse_within(fs.LocalFileSystem(), [path.absolute()])
        entries = [entry for entry in path.iterdir() if not entry.name.startswith(_HIDDEN)]
    elif all(each.is_file() for each in listed):  # As Neo4j's importer takes them.
        return listed
    elif not (entries := _matches(path, base)):
        is_pattern = re.search(r"[*?]", str(path))
        raise HalographError(f"{path} {'matches no file' if is_pattern else 'does not exist'}.")
    skipped = skip.resolve() if isinstance(skip, Path) else None
    files = {file for entry in entries if entry.resolve() != skipped for file in _discover(entry)}
    if not files:
        raise HalographError(f"The folder {path} has no files to read.")
    return sorted(files, key=lambda file: (not _HEADER.search(file.name), file))


def _matches(pattern: Path, base: Path) -> list[Path]:
    def is_hidden(path: Path) -> bool:
        return any(name.startswith(_HIDDEN) for name in path.parts[len(base.parts) :])

    found = map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207
    return [path for path in found if is_hidden(pattern) or not is_hidden(path)]


def _discover(entry: Path) -> list[Path]:
    if entry.is_file():
        return [entry]
    if not is_partition(entry):
        table_formats.refuse_within(fs.LocalFileSystem(), [entry.absolute()])
        raise HalographError(
            f"{entry} is neither a file nor a partition folder such as split=train. Name the file "
            "or folder with the table itself, or give a pattern such as 'edges/*/*.parquet'."
        )
    from pyarrow import dataset  # It is slow to import.

    try:  # Given a schema, it opens no file, so they may have any format.
        found = dataset.dataset(entry.absolute(), pa.schema([]), ignore_prefixes=[*_HIDDEN])
        return [entry / Path(file).relative_to(entry.absolute()) for file in found.files]
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise HalographError(f"Cannot list {entry}: {error}") from None


def _partitions(paths: list[Path], base: Path) -> dict[str, pa.Array]:
    below = [path.relative_to(base) for path in paths if path.is_relative_to(base)]
    names = (_PARTITION.fullmatch(name) for path in below for name in path.parts[:-1])
    if not (keys := dict.fromkeys((name[1] for name in names if name), pa.string())):
        return {}
    from pyarrow import dataset

    try:  # As strings, since Arrow would make a 7 of the id 007.
        hive = dataset.HivePartitioning(pa.schema(keys))
        found = [dataset.get_partition_keys(hive.parse(str(path))) for path in below]
    except (pa.ArrowException, UnicodeError) as error:
        raise HalographError(f"Cannot read the partition folders of {base}: {error}") from None
    values = {key: pa.array([each.get(key) for each in found], pa.large_string()) for key in keys}
    return {key: as_integers(column) for key, column in values.items()}
