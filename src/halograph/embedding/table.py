"""An embedding table whose rows are spread over the workers."""

import math
import os
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from halograph.base.atomic import replacing
from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.embedding import files, streams
from halograph.embedding.owners import Gradient, Owners, Pull, joined
from halograph.embedding.storage import Storage
from halograph.embedding.unique import UniqueKeys
from halograph.kernels.cpu.normal import normal_rows
from halograph.kernels.first_order import first_order
from halograph.kernels.ops.update import Rule, update
from halograph.runtime import buffers
from halograph.sharded.parquet import as_they_are, write_tables
from halograph.sharded.rows import Indices, flat_indices

_MOST_PENDING = 8  # Backward passes whose gradients are kept apart.


class ShardedEmbedding(nn.Module):
    """A `torch.nn.Embedding` whose rows are spread over the workers. All its calls are collective.

    It is outside `parameters()`, `state_dict()` and `to()`. Train it with `hg.optim`, and keep it
    with `hg.save`.

    Args:
        storage: "host", "device", or a folder for files that may be larger than memory.
        std: Rows start normally distributed, from a seed that is drawn from torch's generator.
        dtype: float32 or float64. By default torch's.

    >>> table = hg.ShardedEmbedding(1000, 16)
    >>> table(torch.tensor([[3, 7, 3]])).shape
    torch.Size([1, 3, 16])
    """

    num_embeddings: int
    embedding_dim: int
    _anchor: Tensor
    _owners: Owners
    _storage: Storage
    _weight: Tensor  # [own rows, embedding_dim]

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        storage: str | os.PathLike[str] = "host",
        std: float = 1.0,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        dtype = dtype or torch.get_default_dtype()
        for name, count in (("num_embeddings", num_embeddings), ("embedding_dim", embedding_dim)):
            if not (isinstance(count, Integral) and 1 <= count < 2**48):
                raise HalographError(f"{name} must be from 1 to 2**48 - 1, not {count!r}.")
        if dtype not in (torch.float32, torch.float64):
            raise HalographError(f"A table holds float32 or float64, not {dtype}.")
        if not (isinstance(std, Real) and 0 <= std < math.inf):
            raise HalographError(f"std must be a number of at least 0, not {std!r}.")
        self.num_embeddings, self.embedding_dim = int(num_embeddings), int(embedding_dim)
        layout = [self.num_embeddings, self.embedding_dim, str(dtype), storage == "device", std]
        group.require_same("tables", layout)
        self._owners = Owners(self.num_embeddings)
        self._storage = Storage(storage, self.num_embeddings, dtype)
        self._weight = self._storage.new(self.embedding_dim, None)
        key = int(group.broadcast(torch.randint(2**62, (1,), device="cpu")))
        for block in self._storage.blocks(self._weight):
            own = self._storage.own[block]
            rows = normal_rows(np.arange(own.start, own.stop, own.step), embedding_dim, key, dtype)
            self._weight[block] = rows.mul_(std)
        # It gives look-ups a place in autograd, and the table one in an optimizer's groups.
        self._anchor = torch.empty(0, requires_grad=True)
        self._pending: list[Gradient] = []  # Of the rows that this worker has looked up.
        self._pushed: Gradient | None = None  # Of its own.
        self._prefetched: Pull | None = None

    def forward(self, ids: Indices) -> Tensor:
        """[..., embedding_dim] on this worker's device, for its own `ids` [...], perhaps none."""
        ids = torch.as_tensor(ids)
        rows = _LookUp.apply(self._anchor, self, self._keys(ids))
        return rows if ids.dim() == 1 else rows.view(*ids.shape, self.embedding_dim)

    def prefetch(self, ids: Indices) -> None:
        """Start on the rows of the next look-up. Those that a step changes are sent again."""
        keys = UniqueKeys(self._keys(torch.as_tensor(ids))).keys
        self._forget_prefetched()
        self._prefetched = Pull(keys, self._weight, self._storage, self._owners)

    def write(self, path: str | os.PathLike[str], ids: files.Ids = None) -> None:
        """Write all rows to a `.npy` file, or to a Parquet file beside `ids`.

        `ids` is a `Graph`, or an id for each row. By default rows are known by their numbers.
        """
        path = Path(path).expanduser()
        if path.suffix == ".parquet":
            write_tables(path, self._as_tables(files.as_ids(ids, self.num_embeddings)))
        elif path.suffix == ".npy":
            streams.write_npy(self._storage, self._weight, lambda: replacing(path))
        else:
            raise HalographError(f"A table is written to a .npy or a .parquet file, not to {path}.")

    def warm_start(self, path: str | os.PathLike[str], ids: files.Ids = None) -> int:
        """Take the rows whose `ids` a Parquet file from `write` has, and say how many those are."""
        names = files.as_ids(ids, self.num_embeddings)
        return self._read(Path(path).expanduser(), names, check=True)

    def requires_grad_(self, requires_grad: bool = True) -> "ShardedEmbedding":
        self._anchor.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._pending, self._pushed = [], None

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, storage={self._storage.place!r}"

    def __deepcopy__(self, memo: object) -> "ShardedEmbedding":
        copy = object.__new__(type(self))
        nn.Module.__init__(copy)
        for name in ("num_embeddings", "embedding_dim", "_owners", "_storage", "training"):
            setattr(copy, name, getattr(self, name))
        copy._anchor = torch.empty(0, requires_grad=self._anchor.requires_grad)
        copy._pending, copy._pushed, copy._prefetched = [], None, None
        copy._weight = self._storage.new(self.embedding_dim, None)
        copy._copy_rows(self)
        return copy

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise HalographError(
            "A ShardedEmbedding cannot be pickled, since each worker has only its own rows. Make "
            "it inside the launched function, and keep it with hg.save."
        )

    def _as_tables(self, ids: pa.Array) -> Iterator[pa.Table]:
        """Collective. Only worker 0's have rows."""
        first = 0
        for rows in streams.read_out(self._storage, self._weight):
            yield pa.table({"id": ids.slice(first, len(rows)), **as_they_are(embedding=rows)})
            first += len(rows)

    def _read(
        self,
        path: Path,
        ids: pa.Array,
        column: str = "embedding",
        first: int = 0,
        check: bool = False,
    ) -> int:
        """`ids` are those of the rows from `first` on. With `check`, a bad vector changes none."""
        matched = group.on_first_worker(lambda: files.match(path, ids))
        read = partial(files.read_vectors, path, column, matched, self._weight)
        if check:
            group.on_first_worker(lambda: deque(read(), 0))
        self._forget_prefetched()
        self.zero_grad()
        nothing, count = (torch.empty(0, self.embedding_dim), np.empty(0, np.int64)), 0
        for rows, places in group.read_on_first_worker(read(), nothing):
            unique = UniqueKeys(self._owners.keys(first + places))
            exchange, keys = self._owners.send(unique.keys)
            rows = exchange(rows[torch.from_numpy(unique.order)].to(self._weight.dtype))
            own = torch.from_numpy(self._owners.places(keys)).to(self._weight.device)
            for piece in self._storage.pieces(len(own)):
                self._weight[own[piece]] = rows[piece].to(own.device)
            count += len(places)
        return group.broadcast_json(count)

    def _copy_rows(self, other: "ShardedEmbedding") -> None:
        self._forget_prefetched()
        for block in other._storage.blocks(other._weight):
            self._weight[self._storage.reading(self._weight, block)] = other._weight[block]

    def _keys(self, ids: Tensor) -> np.ndarray:
        if self._owners.workers != group.num_workers():
            raise HalographError("This table was made outside these workers. Make it in hg.launch.")
        flat = flat_indices(ids, self.num_embeddings, "This table takes integer ids")
        return self._owners.keys(flat)

    def _pull(self, keys: np.ndarray, unique: UniqueKeys) -> Tensor:
        pull, self._prefetched = self._prefetched, None
        if pull is not None and group.all_reduce_any(not np.array_equal(pull.keys, unique.keys)):
            pull.rows()  # No transfer may be left under way.
            pull = None
        if pull is None and self._owners.workers == 1 and self._storage.device == group.device():
            return self._storage.gather(self._weight, keys)  # Nothing travels.
        rows = (pull or Pull(unique.keys, self._weight, self._storage, self._owners)).rows()
        out = buffers.empty((len(keys), self.embedding_dim), rows.dtype, rows.device)
        return torch.index_select(rows, 0, torch.from_numpy(unique.places).to(rows.device), out=out)

    def _forget_prefetched(self) -> None:
        if self._prefetched is not None:
            self._prefetched.rows()
            self._prefetched = None

    def _gradient(self) -> Gradient | None:
        """Of this worker's own rows, or None if no worker has one.

        Gradients travel only now, so a worker whose backward pass misses the table stalls nobody.
        """
        if group.all_reduce_any(bool(self._pending)):
            nothing = Gradient(np.empty(0, np.int64), self._weight.new_empty(0, self.embedding_dim))
            pushed = self._owners.push(joined(self._pending or [nothing]), self._storage)
            self._pending = []
            self._pushed = joined([pushed] if self._pushed is None else [self._pushed, pushed])
        return self._pushed

    def _update(self, gradient: Gradient, state: Sequence[Tensor], rule: Rule) -> None:
        places = torch.from_numpy(self._owners.places(gradient.keys)).to(self._storage.device)
        for piece in self._storage.pieces(len(places)):
            update([self._weight, *state], places[piece], gradient.rows[piece], rule)
        if self._prefetched is not None:
            self._prefetched.changed.append(gradient.keys)
        self.zero_grad()


def tables_in(module: nn.Module) -> dict[str, ShardedEmbedding]:
    return {name: m for name, m in module.named_modules() if isinstance(m, ShardedEmbedding)}


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, table: ShardedEmbedding, keys: np.ndarray) -> Tensor:
        ctx.table, ctx.unique = table, UniqueKeys(keys)
        return table._pull(keys, ctx.unique)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        current_worker().gradients.expect_joint_loss()
        pending = ctx.table._pending
        pending.append(Gradient(ctx.unique.keys, ctx.unique.sum(grad)))
        if len(pending) > _MOST_PENDING:
            pending[:] = [joined(pending)]
        return None, None, None
