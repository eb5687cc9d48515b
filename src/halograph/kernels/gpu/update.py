from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.gpu.launch import OPTIONS, block_shape, load_rows, store_rows
from halograph.kernels.ops.update import ADAM, ROW_WISE, Rule


def update(arrays: Sequence[Tensor], rows: Tensor, grad: Tensor, rule: Rule) -> None:
    """A program takes whole rows, since one rule needs the mean of each."""
    assert grad.shape == (len(rows), arrays[0].size(1))
    if not len(rows):
        return
    grad, width, (weight, *state) = grad.contiguous(), grad.size(1), arrays
    columns = triton.next_power_of_2(width)
    block, warps = block_shape(width, columns, (*arrays, grad))
    # As a tensor, since Triton would round a Python float to 32 bits.
    numbers = torch.tensor(rule[1:], dtype=grad.dtype).to(grad.device, non_blocking=True)
    means, squares = state[0] if rule.kind == ADAM else None, state[-1] if state else None
    _update[(triton.cdiv(len(rows), block),)](
        weight, means, squares, rows, grad, len(rows), numbers,
        rule.kind == ROW_WISE, width, block, columns, num_warps=warps, **OPTIONS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _update(
    weight: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    rows: tl.tensor,
    grad: tl.tensor,
    count: tl.tensor,
    numbers: tl.tensor,
    BY_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    real, tile = at < count, tl.arange(0, COLUMNS)[None, :]
    row, step = tl.load(rows + at, mask=real, other=0), load_rows(grad, at, real, tile, WIDTH)
    if BY_ROW:
        total = tl.load(squares + row, mask=real, other=1)
        total += tl.sum(step * step, axis=1, keep_dims=True) / WIDTH
        tl.store(squares + row, total, mask=real)
        step /= tl.sqrt(total) + tl.load(numbers + 1)
    elif squares is not None:
        square = load_rows(squares, row, real, tile, WIDTH)
        if means is not None:
            square += tl.load(numbers + 3) * (step * step - square)
            mean = load_rows(means, row, real, tile, WIDTH)
            step = mean + tl.load(numbers + 2) * (step - mean)
            store_rows(means, row, real, tile, step, WIDTH)
        else:
            square += step * step
        store_rows(squares, row, real, tile, square, WIDTH)
        step /= tl.sqrt(square) + tl.load(numbers + 1)
    changed = load_rows(weight, row, real, tile, WIDTH) - tl.load(numbers) * step
    store_rows(weight, row, real, tile, changed, WIDTH)
