import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.csr import Spans
from halograph.kernels.gpu.launch import load_rows, over_spans, own_spans, own_tile, store_rows


def scan_spans(spans: Spans, mode: int, resumes: bool, x: Tensor, *tensors: Tensor | None) -> None:
    """`mode` is 0, 1 or 2 for the MAXIMUM, TIES and GRADIENT of `ops.maximum`."""
    *_, grad_values, _ = tensors
    arguments, in_turn = (spans.rows, spans.columns, x, *tensors), grad_values is not None
    over_spans(_scan, spans, x.size(1), *arguments, in_turn=in_turn, MODE=mode, RESUMES=resumes)


@triton.jit(do_not_specialize=["count"])
def _scan(
    spans: tl.tuple,
    count: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    x: tl.tensor,
    values: tl.tensor,
    result: tl.tensor,
    share: tl.tensor,
    grad_values: tl.tensor,
    out: tl.tensor,
    MODE: tl.constexpr,
    RESUMES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    span, row, start, length, real = own_spans(spans, rows, count, ROWS)
    tile = own_tile(first, COLUMNS)
    running = tl.zeros((ROWS, COLUMNS), out.dtype.element_ty)
    if RESUMES:
        real = real & (length > 0)
        running = load_rows(out, span, real, tile, WIDTH)
    step, longest = 0, tl.max(length)
    while step < longest:
        live, entry = step < length, start + step
        other = tl.load(columns + entry, mask=live, other=0).to(tl.int64)
        weight = tl.full((ROWS, 1), 1, out.dtype.element_ty)
        if values is not None:
            weight = tl.load(values + entry, mask=live, other=0)
        if MODE == 0:
            message = load_rows(x, other, live, tile, WIDTH) * weight
            wins = (message > running) | (message != message)
            if not RESUMES:
                wins = wins | (step == 0)
            running = tl.where(live & wins, message, running)
        elif MODE == 1:
            source = load_rows(x, other, live, tile, WIDTH)
            won = live & (source * weight == load_rows(result, row, live, tile, WIDTH))
            running += won.to(out.dtype.element_ty)
            if grad_values is not None:
                gradient = tl.where(won, load_rows(share, row, live, tile, WIDTH) * source, 0)
                before = tl.load(grad_values + entry, mask=live, other=0)
                dot = tl.sum(gradient, axis=1, keep_dims=True)
                tl.store(grad_values + entry, before + dot, mask=live)
        else:
            message = load_rows(x, row, live, tile, WIDTH) * weight
            won = message == load_rows(result, other, live, tile, WIDTH)
            running += tl.where(won, load_rows(share, other, live, tile, WIDTH) * weight, 0)
        step += 1
    store_rows(out, span, real, tile, running, WIDTH)
