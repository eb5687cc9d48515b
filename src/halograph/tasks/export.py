"""Writing a trained model's predictions and weights."""

from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.torch
from torch import Tensor

from halograph.store.format import SPLITS

BATCH_VALUES = 1 << 22


def write_predictions(
    path: Path,
    ids: pa.Array,
    out: Tensor,
    split: Tensor,
    columns: Callable[[Tensor], dict[str, pa.Array]],
) -> None:
    """Write `columns(out)` between `id` and `split`. `out` is [N, width]; all are in one order."""

    def table(rows: slice) -> pa.Table:
        codes = split[rows].cpu().numpy()
        names = pa.array(SPLITS).take(pa.array(codes, mask=codes < 0))
        return pa.table({"id": ids[rows], **columns(out[rows].cpu()), "split": names})

    step = max(1, BATCH_VALUES // out.shape[1])
    with path.open("wb") as file, pq.ParquetWriter(file, table(slice(1)).schema) as writer:
        for start in range(0, len(out), step):
            writer.write_table(table(slice(start, start + step)))


def write_weights(path: Path, weights: dict[str, Tensor]) -> None:
    # `save_file` would make the file private whatever the umask, and hide a full disk's errno.
    tensors = {name: value.detach().cpu().contiguous() for name, value in weights.items()}
    path.write_bytes(safetensors.torch.save(tensors))


def rescale_layer(
    weights: dict[str, Tensor], layer: str, factor: Tensor, offset: Tensor
) -> dict[str, Tensor]:
    """Weights with which `layer` gives `factor * out + offset` in place of `out`.

    The layer must be linear in its weights, and add its one bias last.
    """
    names = [name for name in weights if name.startswith(f"{layer}.")]
    assert sum(name.endswith(".bias") for name in names) == 1
    rescaled = dict(weights)
    for name in names:
        value = weights[name]
        scaled = value * factor + offset if name.endswith(".bias") else value * factor[:, None]
        rescaled[name] = scaled.to(value.dtype)
    return rescaled
