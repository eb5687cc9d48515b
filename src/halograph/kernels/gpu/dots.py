import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.csr import Spans
from halograph.kernels.gpu.launch import load_rows, over_spans, own_spans, own_tile


def dot_spans(spans: Spans, left: Tensor, right: Tensor, out: Tensor) -> None:
    over_spans(_dots, spans, right.size(1), spans.columns, left, right, out, in_turn=True)


@triton.jit(do_not_specialize=["count"])
def _dots(
    spans: tl.tuple,
    count: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, _, start, length, real = own_spans(spans, None, count, ROWS)
    tile = own_tile(first, COLUMNS)
    own = load_rows(left, row, real, tile, WIDTH)
    step, longest = 0, tl.max(length)
    while step < longest:
        live, entry = step < length, start + step
        source = tl.load(columns + entry, mask=live, other=0).to(tl.int64)
        dot = tl.sum(own * load_rows(right, source, live, tile, WIDTH), axis=1, keep_dims=True)
        tl.store(out + entry, tl.load(out + entry, mask=live, other=0) + dot, mask=live)
        step += 1
