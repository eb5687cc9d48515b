"""The pattern of a sparse matrix that is made on a GPU, so that the host knows only its sizes."""

from functools import cached_property

import torch
from torch import Tensor

from halograph.base.indices import INT32_LIMIT
from halograph.kernels import csr
from halograph.kernels.csr import Csr, Hubs, Spans
from halograph.kernels.ops.hubs import cut_hubs, join_segments


class DeviceHubs(Hubs):
    """As many segments as the matrix could need. Most are empty, and then belong to any row."""

    def __init__(self, indptr: Tensor, columns: Tensor) -> None:
        self.cut = cut = cut_hubs(indptr, len(columns), csr.GPU_HUB_ENTRIES)
        self.segment_rows = cut.rows
        self.segments = Spans(cut.starts, cut.stops, columns, cut.rows, by_length=False)

    def join(self, partial: Tensor, reduce: str, out: Tensor, resumes: bool = False) -> None:
        join_segments(partial, self.cut, reduce, out, resumes)


class DeviceCsr(Csr):
    """Nothing in it copies between the host and the card, or waits for the card.

    `indptr` [rows + 1] is int64. The `columns` from `indptr[-1]` on are padding, which belongs to
    no row but must name some column. `longest_row` and `longest_column` are any bounds that the
    host knows. Short ones spare the search for hubs.
    """

    is_padded = True

    def __init__(
        self,
        indptr: Tensor,
        columns: Tensor,
        num_columns: int,
        series: str,
        *,
        longest_row: int | None = None,
        longest_column: int | None = None,
    ) -> None:
        assert indptr.dtype == torch.int64
        self.indptr, self.columns = indptr.contiguous(), columns.contiguous()
        self.shape = (len(indptr) - 1, num_columns)
        self.device, self.is_cpu, self.series = indptr.device, indptr.is_cpu, series
        self._longest_row, self._longest_column = longest_row, longest_column

    @cached_property
    def hubs(self) -> DeviceHubs | None:  # type: ignore[override]
        longest = len(self.columns) if self._longest_row is None else self._longest_row
        if min(longest, len(self.columns)) <= csr.GPU_HUB_ENTRIES or not self.shape[0]:
            return None
        return DeviceHubs(self.indptr, self.columns)

    @cached_property
    def rows(self) -> Spans:  # type: ignore[override]
        stops = self.indptr[1:] if self.hubs is None else self.hubs.cut.row_stops
        return Spans(self.indptr[:-1], stops, self.columns, by_length=False)

    @cached_property
    def transposed(self) -> "DeviceCsr":
        columns, entries = self._by_column
        numbers = torch.arange(self.shape[1] + 1, dtype=columns.dtype, device=self.device)
        # Without the last bound, padding falls into the last row.
        narrow = self.shape[0] <= INT32_LIMIT
        rows = torch.searchsorted(self.indptr[1:-1], entries, right=True, out_int32=narrow)
        return DeviceCsr(
            torch.searchsorted(columns, numbers),
            rows,
            self.shape[0],
            str(self.series),
            longest_row=self._longest_column,
            longest_column=self._longest_row,
        )

    @cached_property
    def transposed_entries(self) -> Tensor:
        return self._by_column[1]

    @cached_property
    def with_loops(self) -> tuple["DeviceCsr", Tensor]:
        """With one diagonal entry at the end of each row, in place of those that it has. Also each
        entry's place in a list of these entries and then the new ones."""
        count, rows = self.shape[0], self.entry_rows().to(self.columns.dtype)
        numbers = torch.arange(count + 1, dtype=rows.dtype, device=self.device)
        rows = rows.masked_fill(self.columns == rows, count)  # As padding.
        rows, order = torch.cat([rows, numbers[:-1]]).sort(stable=True)
        indptr, columns = torch.searchsorted(rows, numbers), torch.cat([self.columns, numbers[:-1]])
        longest = None if self._longest_row is None else self._longest_row + 1
        looped = DeviceCsr(
            indptr, columns[order], self.shape[1], str(self.series), longest_row=longest
        )
        return looped, order

    def entry_rows(self) -> Tensor:
        """[entries]: the row of each entry, and one past the last for padding."""
        return torch.searchsorted(self.indptr[1:], self._entries(), right=True)

    @cached_property
    def _by_column(self) -> tuple[Tensor, Tensor]:
        """The columns in ascending order with padding last, and the entries that they are of."""
        keys = self.columns.where(self._entries() < self.indptr[-1], self.shape[1])
        return keys.sort(stable=True)

    def _entries(self) -> Tensor:
        return torch.arange(len(self.columns), device=self.device)
