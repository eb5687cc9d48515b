import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.csr import Spans
from halograph.kernels.gpu.launch import load_rows, over_spans, own_spans, own_tile, store_rows
from halograph.kernels.ops.product import Terms


def sum_spans(spans: Spans, x: Tensor, terms: Terms, out: Tensor, accumulate: bool) -> None:
    over_spans(_sum, spans, x.size(1), spans.columns, x, *terms, out, ACCUMULATE=accumulate)


@triton.jit(do_not_specialize=["count"])
def _sum(
    spans: tl.tuple,
    count: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    x: tl.tensor,
    values: tl.tensor,
    row_scale: tl.tensor,
    column_scale: tl.tensor,
    diagonal: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    ACCUMULATE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, _, start, length, real = own_spans(spans, None, count, ROWS)
    tile = own_tile(first, COLUMNS)
    total = tl.zeros(
        (ROWS, COLUMNS), tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    )
    step, longest = 0, tl.max(length)
    while step < longest:
        for unrolled in tl.static_range(4):  # Keeps several loads in flight.
            live, entry = step + unrolled < length, start + step + unrolled
            source = tl.load(columns + entry, mask=live, other=0).to(tl.int64)
            message = load_rows(x, source, live, tile, WIDTH)
            if values is not None:
                message *= tl.load(values + entry, mask=live, other=0)
            if column_scale is not None:
                message *= tl.load(column_scale + source, mask=live, other=0)
            total += message
        step += 4
    if row_scale is not None:
        total *= tl.load(row_scale + row, mask=real, other=0)
    if diagonal is not None:
        own = load_rows(x, row, real, tile, WIDTH)
        total += own * tl.load(diagonal + row, mask=real, other=0)
    if bias is not None:
        total += tl.load(bias + tile, mask=tile < WIDTH, other=0)
    if ACCUMULATE:
        total += load_rows(out, row, real, tile, WIDTH)
    store_rows(out, row, real, tile, total, WIDTH)
