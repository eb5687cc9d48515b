"""A store's files, each with the entry that describes it in the manifest."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from halograph.base import checksums, progress
from halograph.importing.scratch import pieces
from halograph.importing.writing.sorting import Columns
from halograph.store import format as fmt


@dataclass(frozen=True)
class Files:
    """Those of one set, or of the union."""

    folder: Path
    kind: Literal["nodes", "edges"]
    part: int | str

    def save_each(self, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for name, array in arrays.items():
            entries |= self.save_together({name: array}, pieces(array))
        return entries

    def save_together(
        self, like: dict[str, np.ndarray], parts: Iterable[Columns]
    ) -> dict[str, Any]:
        """Of the types and shapes of `like`. No map is used: a full disk would be a bus error."""
        paths = [self._path(name, "npy") for name in like]
        dtypes = [array.dtype.newbyteorder("<") for array in like.values()]
        for path, dtype, array in zip(paths, dtypes, like.values(), strict=True):
            header = {"descr": dtype.str, "fortran_order": False, "shape": array.shape}
            with path.open("wb") as file:
                np.lib.format.write_array_header_1_0(file, header)
        for columns in parts:
            for path, dtype, column in zip(paths, dtypes, columns, strict=True):
                with path.open("ab") as file:
                    file.write(np.ascontiguousarray(column, dtype).data)
            del columns, column  # Before the next are made.
        progress.report("Writing checksums")
        return {
            name: _describe(path) | {"dtype": dtype.str, "shape": list(array.shape)}
            for (name, array), path, dtype in zip(like.items(), paths, dtypes, strict=True)
        }

    def save_values(self, values: dict[str, pa.Array]) -> dict[str, Any]:
        entries = {}
        for name, array in values.items():
            path = self._path(name, "arrow")
            # Taking every row drops spare bitmaps and offsets, so equal values give equal bytes.
            # Kept columns have none, and may exceed the memory.
            whole = array if array.type == pa.large_binary() else array.take(np.arange(len(array)))
            batch = pa.record_batch({name: whole})
            with path.open("wb") as file, pa.ipc.new_file(file, batch.schema) as writer:
                writer.write_batch(batch)
            entries[name] = _describe(path)
        return entries

    def _path(self, name: str, suffix: str) -> Path:
        return self.folder / fmt.file_name(self.kind, name, suffix, self.part)


def save_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    manifest["fingerprint"] = fmt.fingerprint(manifest)
    manifest[checksums.KEY] = fmt.header_checksum(manifest)
    (folder / fmt.MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def _describe(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    return {"file": path.name, "bytes": path.stat().st_size, "sha256": checksum}
