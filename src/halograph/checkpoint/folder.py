"""A checkpoint's folder, which worker 0 alone reads and writes. docs/reference.md specifies it."""

import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from halograph import __version__
from halograph.drafts import staging_for, swap
from halograph.errors import HalographError

FORMAT = "halograph-checkpoint"
VERSION = 1
MANIFEST = "manifest.json"
STATE = "state.json"
TENSORS = "tensors.safetensors"
_OWN_FILE = re.compile(rf"{MANIFEST}|{STATE}|{TENSORS}|rows\.\d+\.npy|\.DS_Store")


def rows_file(number: int) -> str:
    return f"rows.{number}.npy"


class Summing:
    """Writes to a file, and keeps the checksum of what it wrote."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.checksum = file, 0

    def write(self, data: Any) -> None:
        self._file.write(data)
        self.checksum = zlib.crc32(data, self.checksum)


class Draft:
    """A hidden folder, which takes the place of `path` once it is whole."""

    def __init__(self, path: Path, size: int) -> None:
        self._path, self._checksums = path.resolve(), dict[str, int]()
        self._check_destination()
        self.folder = staging_for(self._path)
        with self.explaining():
            self.folder.mkdir(parents=True)
        if size > (free := shutil.disk_usage(self.folder).free):
            self.discard()
            raise HalographError(
                f"The checkpoint {path} needs {size:,} bytes, but {free:,} are free."
            )

    @contextmanager
    def file(self, name: str) -> Iterator[Summing]:
        with self.explaining(), (self.folder / name).open("wb") as file:
            yield (writer := Summing(file))
            file.flush()
            os.fsync(file.fileno())
        self._checksums[name] = writer.checksum

    def finish(self) -> None:
        header = {"format": FORMAT, "version": VERSION, "halograph": __version__}
        text = json.dumps(header | {"crc32": self._checksums}, indent=2)
        with self.file(MANIFEST) as file:
            file.write(text.encode())
        self._check_destination()
        with self.explaining():
            swap(self.folder, self._path)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = error.strerror or error
            raise HalographError(f"Cannot write the checkpoint {self._path}: {reason}.") from None

    def _check_destination(self) -> None:
        path = self._path
        names = [entry.name for entry in path.iterdir()] if path.is_dir() else None
        is_ours = names == [] or (_manifest(path) and all(map(_OWN_FILE.fullmatch, names or [])))
        if path == Path.cwd() or (path.exists() and not is_ours):
            raise HalographError(
                f"{path} holds something other than a checkpoint, so it is never replaced. Choose "
                "another path."
            )


def verify(path: Path) -> None:
    """Read every byte, so that a damaged checkpoint is refused before anything is overwritten."""
    manifest = _manifest(path)
    if manifest is None:
        raise HalographError(f"{path} is not a checkpoint from hg.save, or lacks its {MANIFEST}.")
    if manifest.get("version") != VERSION:
        raise HalographError(
            f"The checkpoint {path} has format version {manifest.get('version')}, which this "
            "release cannot read. Upgrade with `pip install -U halograph`."
        )
    checksums = manifest.get("crc32") if isinstance(manifest.get("crc32"), dict) else {}
    for name in {STATE, TENSORS, *filter(_OWN_FILE.fullmatch, checksums)}:
        if not (path / name).is_file() or _checksum(path / name) != checksums.get(name):
            raise HalographError(
                f"The checkpoint {path} is damaged: {name} has changed or is gone."
            )


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while data := file.read(2**20):
            checksum = zlib.crc32(data, checksum)
    return checksum


def _manifest(folder: Path) -> Any:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return manifest if isinstance(manifest, dict) and manifest.get("format") == FORMAT else None
