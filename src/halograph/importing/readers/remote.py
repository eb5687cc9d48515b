"""Tables in object stores. They are copied to disk first, since a table is read several times.

An address travels as a path, which has one slash less: `s3:/bucket/key`.
"""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
from pyarrow import fs

from halograph.base import progress
from halograph.base.errors import HalographError
from halograph.importing.readers import table_formats
from halograph.importing.readers.parts import fixed_part
from halograph.importing.tables.table import Source

AnySource = TypeVar("AnySource", bound=Source | None)
_STORES = {  # Google's client would go on trying for a quarter of an hour.
    "s3:": "s3://{}",
    "s3a:": "s3://{}",
    "gs:": "gs://{}?retry_limit_seconds=15",
}
_OTHERS = ("http:", "https:", "hdfs:", "abfs:", "abfss:", "az:", "wasbs:", "dbfs:", "ftp:")
_open_bucket = fs.FileSystem.from_uri


def is_address(path: Path) -> bool:
    return len(path.parts) > 1 and path.parts[0] in (*_STORES, *_OTHERS)


def fetch(address: Path, folder: Path) -> Path:
    """Copy an object, a folder or a pattern's matches, and return the like path in `folder`."""
    scheme, host, *keys = address.parts
    shown = f"{scheme}//{Path(host, *keys)}"
    if scheme not in _STORES or ".." in address.parts:
        raise HalographError(f"Cannot read {shown}. Copy it to a disk, to s3:// or to gs://.")
    try:
        filesystem, bucket = _open_bucket(_STORES[scheme].format(host))
        wanted = Path(bucket, *keys)
        shown = f"{scheme}//{wanted}"  # Without any credentials before the bucket's name.
        if not (files := _list(filesystem, wanted, f"{scheme}//")):
            raise HalographError(f"{shown} does not exist, or matches no object.")
        done, total = 0, sum(file.size for file in files)
        for file in files:
            progress.report(f"Copying {shown}", done, total)
            (copy := folder / scheme / file.path).parent.mkdir(parents=True, exist_ok=True)
            fs.copy_files(file.path, str(copy), filesystem, fs.LocalFileSystem())
            done += file.size
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise HalographError(
            f"Cannot copy {shown} to disk: {str(error).rstrip('.')}. Check the address, your "
            "credentials, and the free space beside the output."
        ) from None
    return folder / scheme / wanted


def rereadable(source: AnySource, folder: Path) -> AnySource | Path:
    """For a pipe, or an address such as s3://bucket/key, a copy in `folder`."""
    if isinstance(source, Path) and is_address(source):
        return fetch(source, folder)
    if not isinstance(source, Path) or not (source.is_fifo() or source.is_char_device()):
        return source
    if source.is_char_device():
        raise HalographError(f"{source} is a device. Give a file, or a pipe.")
    copy = Path(tempfile.mkdtemp(dir=folder), source.name)
    with source.open("rb") as pipe, copy.open("wb") as file:
        shutil.copyfileobj(pipe, file)
    return copy


@contextmanager
def naming_addresses(folder: Path) -> Iterator[None]:
    """Let errors about the copies in `folder` name their originals."""
    try:
        yield
    except HalographError as error:
        for scheme in _STORES:
            if (copies := f"{folder / scheme}/") in str(error):
                error.args = (str(error).replace(copies, f"{scheme}//"),)
        raise


def _list(filesystem: fs.FileSystem, wanted: Path, scheme: str) -> list[fs.FileInfo]:
    base = fixed_part(wanted)
    info = filesystem.get_file_info(str(base))
    is_delta = base == wanted and table_formats.kind_of(filesystem, base) == table_formats.DELTA
    if not is_delta and (not info.is_file or base.suffix in table_formats.SUFFIXES):
        table_formats.refuse_within(filesystem, [base], scheme)
    if info.is_file:
        return [info]
    found = filesystem.get_file_info(fs.FileSelector(str(base), True, recursive=True))
    files = [each for each in found if each.is_file and ".." not in Path(each.path).parts]
    # Here `*` also matches a slash, so this keeps all that the pattern will match on disk.
    pattern = str(wanted).replace("**/", "*")
    files = [f for f in files if any(fnmatchcase(f.path, pattern + end) for end in ("", "/*"))]
    if base != wanted:  # The copy will lack the logs of any tables that the pattern reaches into.
        # Of a table's folders only those above its partitions can hold a log.
        folders = {Path(file.path.split("=")[0]).parent for file in files}
        table_formats.refuse_within(filesystem, folders, scheme)
    return files
