"""The pattern of a local sparse matrix, and how its rows are shared out among threads."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from halograph.base.indices import index_dtype
from halograph.kernels import choice
from halograph.kernels.cpu import simd
from halograph.runtime import buffers, threads
from halograph.runtime.context import current_runtime

# A row with more entries than this is a hub, and is cut into segments of this length.
HUB_ENTRIES = 4096
GPU_HUB_ENTRIES = 256
_WINDOW = 4096  # A GPU takes spans by length, but only within windows, to keep blocks together.
_TILE_BYTES = 512  # Of a row's running result: all of AVX2's registers.
_ROW_COST = 4  # Starting and storing a row takes about as long as this many entries.


class Spans:
    """Runs of entries, each of which a kernel reduces to one row: `starts[i]` to `stops[i]`."""

    def __init__(self, starts: np.ndarray, stops: np.ndarray, device: torch.device) -> None:
        self.starts = torch.from_numpy(starts).to(device)
        self.stops = torch.from_numpy(stops).to(device)
        self._bounds: dict[int, list[int]] = {}
        self._cost = int((stops - starts).sum()) + _ROW_COST * len(starts)

    def __len__(self) -> int:
        return len(self.starts)

    @cached_property
    def by_length(self) -> Tensor:
        """[spans]: the order in which a GPU takes them."""
        window = torch.arange(len(self), device=self.starts.device) // _WINDOW
        return (window * 2**32 - (self.stops - self.starts)).argsort(stable=True)

    def run(self, kernel: Callable[..., None], x: Tensor, *args: Any) -> None:
        """Call `kernel(first, stop, starts, stops, column, lanes, *args)` on the CPU.

        The calls cover every span, and every tile of the columns of `x`.
        """
        current_runtime().budget.make_room(x.nbytes, f"{len(x):,} rows of width {x.size(1)}")
        tiles = list(simd.tiles(x.size(1), _TILE_BYTES // max(4, x.element_size())))
        self.run_tiles(kernel, tiles, x.size(1), *args)

    def run_tiles(
        self, kernel: Callable[..., None], tiles: list[tuple[int, Any]], width: int, *args: Any
    ) -> None:
        """As `run`, for any (number, lanes) that together cover `width` columns."""
        parts = threads.count_parts(self._cost * width)
        if parts not in self._bounds:
            cost = np.cumsum((self.stops - self.starts).numpy() + _ROW_COST)
            cuts = np.searchsorted(cost, np.arange(1, parts) * self._cost // parts)
            self._bounds[parts] = [0, *cuts.tolist(), len(self)]
        bounds, starts, stops = self._bounds[parts], self.starts.numpy(), self.stops.numpy()
        arrays = tree_map_only(Tensor, threads.as_array, args)

        def run_part(part: int) -> None:
            for column, lanes in tiles:
                kernel(bounds[part], bounds[part + 1], starts, stops, column, lanes, *arrays)

        threads.run_parts(parts, run_part)


@dataclass(frozen=True)
class Hubs:
    """The longest rows, cut up so that no thread is left alone with one."""

    rows: Tensor  # [hubs]
    segments: Spans
    segment_rows: Tensor  # [segments]
    offsets: Tensor  # [hubs + 1], into the segments

    def combine(self, partial: Tensor, reduce: str) -> Tensor:
        """[segments, width] to [hubs, width], in a fixed order."""
        return torch.segment_reduce(partial, reduce, offsets=self.offsets, unsafe=True)


class Csr:
    """Which entries a matrix has. Their values, if any, are passed to each operation.

    A kernel runs over `rows`, in which hubs are empty, and then over the segments of `hubs`.
    The cut depends on the matrix alone, so no result depends on the number of threads.
    """

    def __init__(
        self,
        indptr: np.ndarray,
        columns: np.ndarray,
        num_columns: int,
        device: torch.device,
        choices: dict[Hashable, bool] | None = None,
    ) -> None:
        indptr = np.require(indptr, np.int64, ["C", "W"])
        columns = np.require(columns, index_dtype(num_columns), ["C", "W"])
        self.shape = (len(indptr) - 1, num_columns)
        self.device = device
        self.indptr = torch.from_numpy(indptr).to(device)
        self.columns = buffers.adopt(columns, device)
        # Whether Triton runs each kind of product. A series of matrices may share these.
        self.choices, self._shared = {} if choices is None else choices, choices
        limit = HUB_ENTRIES if choice.on_numba(device) else GPU_HUB_ENTRIES
        self.hubs = _cut_hubs(indptr, limit, device)
        stops = indptr[1:]
        if self.hubs is not None:
            stops = np.where(np.diff(indptr) > limit, indptr[:-1], stops)
        self.rows = Spans(indptr[:-1], stops, device)

    @property
    def likeness(self) -> Hashable:
        """Equal for matrices that one race can decide for. A batch's hops and their transposes
        differ widely in size, and in the length of their rows."""
        sizes = (*self.shape, len(self.columns))
        return *(size.bit_length() for size in sizes), self.hubs is None

    @property
    def transposed(self) -> "Csr":
        return self._transposed or self

    @cached_property
    def transposed_entries(self) -> Tensor:
        """[entries]: where each entry of `transposed` stands in this matrix."""
        count = len(self.columns)
        entries = np.arange(count, dtype=index_dtype(count))
        return buffers.adopt(self._to_scipy(entries).tocsc().data, self.device)

    def entry_rows(self) -> Tensor:
        """[entries]: the row of each entry."""
        return torch.repeat_interleave(self.indptr.diff(), output_size=len(self.columns))

    @cached_property
    def _transposed(self) -> "Csr | None":
        """None for a symmetric pattern, as an undirected graph has: one copy serves both."""
        matrix = self._to_scipy(np.zeros(len(self.columns), np.int8))
        flipped = matrix.tocsc()
        if (
            self.shape[0] == self.shape[1]
            and np.array_equal(flipped.indptr, matrix.indptr)
            and np.array_equal(flipped.indices, matrix.indices)
        ):
            return None
        return Csr(flipped.indptr, flipped.indices, self.shape[0], self.device, self._shared)

    def _to_scipy(self, data: np.ndarray) -> scipy.sparse.csr_matrix:
        # Unlike csr_array, csr_matrix narrows indptr rather than widen the columns.
        arrays = (data, self.columns.cpu().numpy(), self.indptr.cpu().numpy())
        return scipy.sparse.csr_matrix(arrays, shape=self.shape)


@cache
def sample_matrix(device: torch.device) -> Csr:
    """A small square matrix to check a kernel on: it has empty rows, and a hub each way."""
    lengths = np.append(np.arange(39) % 5, GPU_HUB_ENTRIES * 2 + 9)
    columns = np.arange(lengths.sum()) * 7 % 40 * (np.arange(lengths.sum()) % 2)
    return Csr(np.concatenate([[0], np.cumsum(lengths)]), columns, 40, device)


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which numbers of `dtype` are added up."""
    return torch.promote_types(dtype, torch.float32)


def _cut_hubs(indptr: np.ndarray, limit: int, device: torch.device) -> Hubs | None:
    lengths = np.diff(indptr)
    rows = np.flatnonzero(lengths > limit)
    if len(rows) == 0:
        return None
    counts = -(-lengths[rows] // limit)
    offsets = np.concatenate([[0], np.cumsum(counts)])
    segment_rows = np.repeat(rows, counts)
    nth = np.arange(offsets[-1]) - np.repeat(offsets[:-1], counts)
    starts = indptr[segment_rows] + nth * limit
    return Hubs(
        rows=torch.from_numpy(rows).to(device),
        segments=Spans(starts, np.minimum(starts + limit, indptr[segment_rows + 1]), device),
        segment_rows=torch.from_numpy(segment_rows).to(device),
        offsets=torch.from_numpy(offsets).to(device),
    )
