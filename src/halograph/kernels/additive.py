"""GAT's attention on a CPU: score = leaky_relu(query[i] + key[j] + bias[entry]), one per head.

Scores cost little next to the values, so each pass reads the wide rows once, for all heads. The
backward pass does so along the columns, and leaves one number per entry and head, from which two
narrow sweeps make the gradients of the queries and the keys. It never needs the result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halograph.kernels import additive_cpu, budget, buffers, dropout, simd, timeline
from halograph.kernels.csr import Csr, Spans
from halograph.kernels.first_order import first_order

_WIDEST = 128  # Columns that one sweep sums, unless a single head has more.


def additive_attention(csr: Csr, operands: Any, options: Any, offset: Tensor | None) -> Tensor:
    """As `attention`, for contiguous operands in the type of sums."""
    query, key, value, _, bias, *_ = operands
    offset = value.new_zeros(value.size(1)) if offset is None else offset.to(value.dtype)
    return _Additive.apply(csr, options, query, key, value, bias, offset.contiguous())


class _Sweeps:
    """Runs the kernels over spans, with the arguments that they share."""

    def __init__(self, options: Any, query: Tensor, key: Tensor, value: Tensor, bias: Any) -> None:
        self.value, heads, channels = value, options.heads, value.size(1) // options.heads
        fitting = range(1, max(1, _WIDEST // channels) + 1)
        together = max(count for count in fitting if heads % count == 0)
        self.lanes = simd.lanes(together * channels)
        self.tiles = [(head, simd.lanes(together)) for head in range(0, heads, together)]
        slope, scale = value.new_tensor([options.slope, dropout.keep_scale(options.p)]).numpy()
        self.scoring = (query, key, value.new_empty(0, 0) if bias is None else bias, slope)
        self.no_index = value.new_empty(0, dtype=torch.int64)
        ids = self.no_index if options.ids is None else options.ids
        self.mask = (ids, options.key, dropout.threshold(options.p), scale)

    def new(self, rows: int, width: int) -> Tensor:
        return buffers.empty((rows, width), self.value.dtype, self.value.device)

    def run(self, kernel: Callable[..., None], spans: Spans, *arguments: Any) -> None:
        budget.make_room(self.value.nbytes, f"attention over {len(self.value):,} rows")
        with timeline.span("sparse", self.value.device):
            spans.run_tiles(kernel, self.tiles, self.value.size(1), *arguments)

    def sums(self, kernel: Callable[..., None], csr: Csr, width: int, *arguments: Any) -> Tensor:
        """[rows, width], from `kernel(..., rows, *arguments, out)`."""
        out = self.new(csr.shape[0], width)
        self.run(kernel, csr.rows, self.no_index, *arguments, out)
        if (hubs := csr.hubs) is not None:
            partial = self.new(len(hubs.segments), width)
            self.run(kernel, hubs.segments, hubs.segment_rows, *arguments, partial)
            out[hubs.rows] = hubs.combine(partial, "sum")
        return out


def _whole_rows(csr: Csr) -> Spans:
    """With the hubs uncut, for the narrow sweeps that normalise a row."""
    if csr.hubs is None:
        return csr.rows
    return Spans(csr.indptr[:-1].numpy(), csr.indptr[1:].numpy(), csr.device)


class _Additive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, csr: Csr, options: Any, *tensors: Any) -> Tensor:
        query, key, value, bias, offset = tensors
        sweeps = _Sweeps(options, query, key, value, bias)
        # [rows, 3 x heads]: the query, the top score, and one over the sum of exponentials.
        of_rows = sweeps.new(len(query), 3 * options.heads)
        sweeps.run(additive_cpu.normalise, _whole_rows(csr), csr.columns, sweeps.scoring, of_rows)
        scoring = (of_rows, *sweeps.scoring[1:])
        arguments = (sweeps.lanes, csr.columns, scoring, sweeps.mask, value, offset[None])
        out = sweeps.sums(additive_cpu.forward, csr, value.size(1), *arguments)
        if csr.hubs is not None:
            out[csr.hubs.rows] += offset
        ctx.csr, ctx.options = csr, options
        ctx.save_for_backward(of_rows, key, value, bias)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        csr, heads, grad = ctx.csr, ctx.options.heads, grad.contiguous()
        sweeps = _Sweeps(ctx.options, *ctx.saved_tensors)
        flipped, places, value = csr.transposed, csr.transposed_entries, sweeps.value
        by_entry, grad_query = sweeps.new(len(places), heads), sweeps.new(len(grad), heads)
        grad_value = sweeps.sums(
            additive_cpu.backward, flipped, value.size(1), sweeps.lanes, flipped.columns, places,
            sweeps.scoring, sweeps.mask, value, grad, by_entry,
        )  # fmt: skip
        arguments = (csr.columns, sweeps.scoring, by_entry, grad_query)
        sweeps.run(additive_cpu.through_softmax, _whole_rows(csr), *arguments)
        grad_key = sweeps.sums(additive_cpu.sum_entries, flipped, heads, places, by_entry)
        for_bias, for_offset = ctx.needs_input_grad[-2:]
        grad_bias, grad_offset = by_entry if for_bias else None, grad.sum(0) if for_offset else None
        return None, None, grad_query, grad_key, grad_value, grad_bias, grad_offset
