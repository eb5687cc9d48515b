"""Writing a model's weights, and results as CSV, which has no lists and may meet a spreadsheet."""

from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import safetensors.torch
from pyarrow import csv
from torch import Tensor

from halograph.base.atomic import replacing

OpenWriter = Callable[[BinaryIO, pa.Schema], pq.ParquetWriter | csv.CSVWriter]


def write_weights(path: Path, weights: dict[str, Tensor]) -> None:
    # `save_file` would make the file private whatever the umask, and hide a full disk's errno.
    tensors = {name: value.detach().cpu().contiguous() for name, value in weights.items()}
    with replacing(path) as file:
        file.write(safetensors.torch.save(tensors))


def writer_for(path: Path, parquet: OpenWriter = pq.ParquetWriter) -> OpenWriter:
    return _CsvWriter if path.suffix.lower() == ".csv" else parquet


class _CsvWriter(csv.CSVWriter):
    def __init__(self, file: BinaryIO, schema: pa.Schema) -> None:
        super().__init__(file, _flat(schema.empty_table()).schema)

    def write_table(self, table: pa.Table) -> None:
        super().write_table(_flat(table))


def _flat(table: pa.Table) -> pa.Table:
    columns: dict[str, pa.ChunkedArray] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_fixed_size_list(column.type):
            width = column.type.list_size
            columns |= {f"{name}_{nth}": pc.list_element(column, nth) for nth in range(width)}
            continue
        if pa.types.is_list(column.type):
            column = pc.binary_join(column.cast(pa.list_(pa.string())), ";")
        if column.type in (pa.string(), pa.large_string()):  # Text must not run as a formula.
            column = pc.replace_substring_regex(column, r"^([-=+@\t\r])", r"'\1")
        columns[name] = column
    return pa.table(columns)
