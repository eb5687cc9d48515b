from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.gpu.gather import address
from halograph.kernels.gpu.launch import OPTIONS, block_shape, load_rows, store_rows
from halograph.kernels.ops.gather import Tiered
from halograph.kernels.ops.update import ADAM, ROW_WISE


def update(grad: Tensor, rows: Tensor, arrays: Sequence[Tiered], kind: int, rule: Tensor) -> None:
    """A program takes whole rows, since one rule needs the mean of each."""
    assert grad.shape == (len(rows), arrays[0].width)
    if not len(rows):
        return
    grad, width, (weight, *state) = grad.contiguous(), grad.size(1), arrays
    columns = triton.next_power_of_2(width)
    block, warps = block_shape(width, columns, (weight.card, grad))
    means, squares = state[0] if kind == ADAM else None, state[-1] if state else None
    _update[(triton.cdiv(len(rows), block),)](
        weight, means, squares, rows, grad, len(rows), rule,
        kind == ROW_WISE, len(state), width, block, columns, num_warps=warps, **OPTIONS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _update(
    weight: tl.tuple,
    means: tl.tuple,
    squares: tl.tuple,
    rows: tl.tensor,
    grad: tl.tensor,
    count: tl.tensor,
    rule: tl.tensor,
    BY_ROW: tl.constexpr,
    STATES: tl.constexpr,  # Triton 3.6 cannot compare a tuple with None.
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row, tile = tl.load(rows + at, mask=at < count, other=-1), tl.arange(0, COLUMNS)[None, :]
    real = row >= 0
    step = load_rows(grad, at, real, tile, WIDTH)
    if BY_ROW:
        of_total = address(squares, row, real, 1)
        total = tl.load(of_total, mask=real, other=1)
        total += tl.sum(step * step, axis=1, keep_dims=True) / WIDTH
        tl.debug_barrier()  # Several threads may read a total, and one of them writes it.
        tl.store(of_total, total, mask=real)
        step /= tl.sqrt(total) + tl.load(rule + 1)
    elif STATES > 0:
        of_square = address(squares, row, real, WIDTH)
        square = load_rows(of_square, 0, real, tile, WIDTH)
        if STATES == 2:
            square += tl.load(rule + 3) * (step * step - square)
            of_mean = address(means, row, real, WIDTH)
            mean = load_rows(of_mean, 0, real, tile, WIDTH)
            step = mean + tl.load(rule + 2) * (step - mean)
            store_rows(of_mean, 0, real, tile, step, WIDTH)
        else:
            square += step * step
        store_rows(of_square, 0, real, tile, square, WIDTH)
        step /= tl.sqrt(square) + tl.load(rule + 1)
    of_weight = address(weight, row, real, WIDTH)
    changed = load_rows(of_weight, 0, real, tile, WIDTH) - tl.load(rule) * step
    store_rows(of_weight, 0, real, tile, changed, WIDTH)
