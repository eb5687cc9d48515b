"""The mark by which a Parquet file of vectors names its run, wherever the file is taken."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from halograph.base import checksums
from halograph.base.atomic import final_name
from halograph.base.errors import HalographError
from halograph.runs import run_folder
from halograph.runs.export import OpenWriter
from halograph.runs.snapshot import Snapshot

_KEY = b"halograph"


@dataclass(frozen=True)
class Provenance:
    run: str  # Where the run was, as an absolute path.
    checksum: int  # Of its split's file, or of its summary if it stored no split.
    omits_edges: bool = False  # The vectors saw edges that the split has not as trained on.

    @classmethod
    def of_run(cls, run: Snapshot, *, omits_edges: bool = False) -> "Provenance":
        checksum = (run.summary.files or {}).get(run_folder.SPLIT, run.identity)
        return cls(str(run.path.resolve()), checksum, omits_edges)

    @classmethod
    def read(cls, path: Path) -> "Provenance | None":
        """None for a file without a mark."""
        try:
            mark = (pq.read_schema(path).metadata or {}).get(_KEY)
        except (OSError, pa.ArrowException):
            return None  # Reading its vectors will say what is wrong.
        try:
            fields = mark and json.loads(mark)
            return fields and cls(str(fields["run"]), fields["checksum"], fields["omits_edges"])
        except (KeyError, TypeError, ValueError):
            raise HalographError(f"{path} is damaged. Give --warm-start its run instead.") from None

    def writer(self, file: BinaryIO, schema: pa.Schema) -> pq.ParquetWriter:
        return pq.ParquetWriter(file, schema.with_metadata({_KEY: json.dumps(asdict(self))}))


def writer_in(folder: Path | None) -> OpenWriter:
    """For the vectors of a run that is at work in `folder`, which only worker 0 has."""
    if folder is None:
        return pq.ParquetWriter
    run = Path(final_name(folder)).resolve()
    return Provenance(str(run), checksums.of_file(folder / run_folder.SPLIT)).writer
