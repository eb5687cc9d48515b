"""GAT's attention on a CPU: score = leaky_relu(query[i] + key[j] + bias[entry]), one per head.

Scores cost little next to the values, so each of three sweeps reads the wide rows once, for all
heads, and nothing is kept per entry. With weights w and the leaky ReLU's slopes s, the gradient of
what that is given is w s (grad[i] . value[j] - grad[i] . result[i]). Summed along a row it is the
query's, and along a column the key's. Both sums need a dot product only once they are complete.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halograph.kernels import additive_cpu, budget, buffers, dropout, simd, timeline
from halograph.kernels.column_sums import column_sums
from halograph.kernels.csr import Csr, Hubs
from halograph.kernels.first_order import first_order

_WIDEST = 128  # Columns that one sweep sums, unless a single head has more.


def additive_attention(csr: Csr, operands: Any, options: Any, offset: Tensor | None) -> Tensor:
    """As `attention`, for contiguous operands in the type of sums."""
    query, key, value, _, bias, *_ = operands
    offset = value.new_zeros(value.size(1)) if offset is None else offset.to(value.dtype)
    return _Additive.apply(csr, options, query, key, value, bias, offset.contiguous())


class _Sweeps:
    """Runs the kernels, with the arguments that they share."""

    def __init__(self, options: Any, key: Tensor, value: Tensor, bias: Tensor | None) -> None:
        self.value, heads, channels = value, options.heads, value.size(1) // options.heads
        fitting = range(1, max(1, _WIDEST // channels) + 1)
        together = max(count for count in fitting if heads % count == 0)
        self.lanes = simd.lanes(together * channels)
        self.tiles = [(head, simd.lanes(together)) for head in range(0, heads, together)]
        slope, scale = value.new_tensor([options.slope, dropout.keep_scale(options.p)]).numpy()
        self.scoring = (key, self.new(0, 0) if bias is None else bias, slope)
        self.no_index = value.new_empty(0, dtype=torch.int64)
        ids = self.no_index if options.ids is None else options.ids
        self.mask = (ids, options.key, dropout.threshold(options.p), scale)

    def new(self, rows: int, width: int) -> Tensor:
        return buffers.empty((rows, width), self.value.dtype, self.value.device)

    def run(
        self, kernel: Callable[..., None], csr: Csr, of_rows: Tensor, *rest: Any, widths: list[int]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The kernel's outputs of these widths: for the rows, and for any hubs' segments."""
        budget.make_room(self.value.nbytes, f"attention over {len(self.value):,} rows")
        shared = (self.lanes, csr.columns, (of_rows, *self.scoring), self.mask, self.value, *rest)
        jobs = [(csr.rows, self.no_index)]
        jobs += [] if csr.hubs is None else [(csr.hubs.segments, csr.hubs.segment_rows)]
        outs: tuple[list[Tensor], list[Tensor]] = ([], [])
        with timeline.span("sparse", self.value.device):
            for (spans, rows), own in zip(jobs, outs, strict=False):
                own += [self.new(len(spans), width) for width in widths]
                spans.run_tiles(kernel, self.tiles, self.value.size(1), rows, *shared, *own)
        return outs


class _Additive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, csr: Csr, options: Any, *tensors: Any) -> Tensor:
        query, key, value, bias, offset = tensors
        sweeps, widths = _Sweeps(options, key, value, bias), [value.size(1), 3 * options.heads]
        (out, of_rows), partial = sweeps.run(
            additive_cpu.forward, csr, query, offset[None], widths=widths
        )
        if (hubs := csr.hubs) is not None:
            results, of_rows[hubs.rows, options.heads :] = _join_segments(hubs, *partial)
            out[hubs.rows] += results
        ctx.csr, ctx.options = csr, options
        ctx.save_for_backward(of_rows, key, value, bias)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        csr, heads, grad = ctx.csr, ctx.options.heads, grad.contiguous()
        (of_rows, key, value, bias), (for_bias, for_offset) = (
            ctx.saved_tensors,
            ctx.needs_input_grad[-2:],
        )
        sweeps = _Sweeps(ctx.options, key, value, bias)
        (grad_query, of_rows), partial = sweeps.run(
            additive_cpu.backward_by_rows, csr, of_rows, grad, widths=[heads, 4 * heads]
        )
        if (hubs := csr.hubs) is not None:
            sloped_dot, slopes, dot = hubs.combine(partial[1][:, : 3 * heads], "sum").chunk(3, 1)
            grad_query[hubs.rows], of_rows[hubs.rows, 3 * heads :] = sloped_dot - dot * slopes, dot

        by_entry = bias is not None or ctx.options.ids is not None
        places = csr.transposed_entries if by_entry else sweeps.no_index
        grad_bias = sweeps.new(len(places) if for_bias else 0, heads)
        grads, partial = sweeps.run(
            additive_cpu.backward_by_columns, csr.transposed, of_rows, grad, places, grad_bias,
            widths=[heads, value.size(1)],
        )  # fmt: skip
        if (hubs := csr.transposed.hubs) is not None:
            for whole, segments in zip(grads, partial, strict=True):
                whole[hubs.rows] = hubs.combine(segments, "sum")
        grad_offset = column_sums(grad) if for_offset else None
        return None, None, grad_query, *grads, grad_bias if for_bias else None, grad_offset


def _join_segments(hubs: Hubs, sums: Tensor, of_segments: Tensor) -> tuple[Tensor, Tensor]:
    """Each hub's result, and [hubs, 2 x heads]: its shifts and one over its sums."""
    _, shifts, totals = of_segments.chunk(3, 1)
    shift = hubs.combine(shifts, "max")
    factors = (shifts - shift.repeat_interleave(hubs.offsets.diff(), 0)).exp()
    share = hubs.combine(totals * factors, "sum").reciprocal()
    sums = hubs.combine(sums.unflatten(1, (factors.size(1), -1)) * factors[..., None], "sum")
    return (sums * share[..., None]).flatten(1), torch.cat([shift, share], 1)
