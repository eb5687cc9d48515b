"""Table formats with a log, whose data files also hold rows that were deleted or replaced."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from halograph.base.errors import HalographError
from halograph.importing.tables.dtypes import plain_type

SUFFIXES = (".parquet", ".orc", ".avro")  # Of their data files.
DELTA = "a Delta table"
# A folder within the table's, and the pattern of a name in that.
_LOGS = {
    DELTA: ("_delta_log", "*"),
    "an Iceberg table": ("metadata", "*.metadata.json*"),
    "a Hudi table": (".hoodie", "*"),
    "a Paimon table": ("schema", "schema-0"),
    "a Lance table": ("_versions", "*.manifest"),
    "the output of Spark's streaming": ("_spark_metadata", "*"),
}
_EXPORT = "Export its current rows as plain Parquet, and import those."


def is_delta(folder: Path) -> bool:
    return (folder / "_delta_log").is_dir()


def kind_of(filesystem: fs.FileSystem, folder: Path) -> str | None:
    for kind, (log, pattern) in _LOGS.items():
        with suppress(OSError, UnicodeError):  # It is not there, or is not ours to list.
            entries = filesystem.get_file_info(fs.FileSelector(str(folder / log)))
            if any(Path(entry.path).match(pattern) for entry in entries):
                return kind
    return None


def refuse_within(filesystem: fs.FileSystem, folders: Iterable[Path], scheme: str = "") -> None:
    """If any of them is such a table, or lies in one. `scheme` starts a path in messages."""
    for folder in sorted({each for inner in folders for each in (inner, *inner.parents)}):
        if folder.name and (kind := kind_of(filesystem, folder)):
            advice = "Give that folder itself, which is read by its log." * (kind == DELTA)
            raise HalographError(
                f"{scheme}{folder} is {kind}, whose files may also hold rows that were deleted "
                f"or replaced. {advice or _EXPORT}"
            )


def delta_parts(folder: Path) -> tuple[list[Path], dict[str, pa.Array]]:
    """The files of its newest version, and their values of each partition column."""
    try:
        import deltalake
    except ImportError:
        raise HalographError(
            f"{folder} is {DELTA}. To read it, run: pip install 'halograph[delta]'"
        ) from None
    from pyarrow.dataset import get_partition_keys

    try:
        table = deltalake.DeltaTable(folder.absolute())
        # It refuses a table whose files alone are not its rows, as with deletion vectors.
        found = table.to_pyarrow_dataset(filesystem=fs.LocalFileSystem())
    except (deltalake.exceptions.DeltaError, OSError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise HalographError(
            f"{folder} is {DELTA} that cannot be read: {reason}. {_EXPORT}"
        ) from None
    fragments = sorted(found.get_fragments(), key=lambda fragment: fragment.path)
    if not fragments:
        raise HalographError(f"{folder} is {DELTA} with no rows.")
    keys = [get_partition_keys(fragment.partition_expression) for fragment in fragments]
    partitions = {
        name: plain_type(pa.array([each.get(name) for each in keys], found.schema.field(name).type))
        for name in table.metadata().partition_columns
    }
    return [folder / fragment.path for fragment in fragments], partitions
