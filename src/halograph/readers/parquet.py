"""Parquet tables."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from halograph.errors import HalographError
from halograph.readers.columns import plain_type
from halograph.readers.table import Table


def read_parquet(path: Path, data: bytes) -> Table:
    try:
        table = pq.ParquetFile(pa.py_buffer(data)).read()
        columns = [plain_type(column) for column in table.columns]
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise HalographError(f"{path} is a damaged or unfinished Parquet file: {error}") from None
    names = table.column_names
    return Table(path, pa.table(columns, names=names), named=True).with_names(names)
