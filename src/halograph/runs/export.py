"""Writing a trained model's predictions and weights."""

from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import safetensors.torch
from torch import Tensor

from halograph.base.atomic import replacing
from halograph.sharded.parquet import write_rows
from halograph.sharded.rows import Rows
from halograph.store.format import SPLITS


def write_predictions(
    path: Path,
    nodes: Rows,
    ids: pa.Array,
    out: Tensor,
    split: Tensor,
    columns: Callable[[Tensor], dict[str, pa.Array]],
) -> None:
    """Collective: write `columns(out)` between `id` and `split`. `out` is [nodes, width]."""

    def encode(out: Tensor, split: Tensor) -> dict[str, pa.Array]:
        codes = pa.array(split.numpy(), mask=split.numpy() < 0)
        return {**columns(out), "split": pa.array(SPLITS).take(codes)}

    write_rows(path, nodes, ids, {"out": out, "split": split}, encode)


def write_weights(path: Path, weights: dict[str, Tensor]) -> None:
    # `save_file` would make the file private whatever the umask, and hide a full disk's errno.
    tensors = {name: value.detach().cpu().contiguous() for name, value in weights.items()}
    with replacing(path) as file:
        file.write(safetensors.torch.save(tensors))
