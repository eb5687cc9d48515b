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

from halograph.kernels import additive_cpu
from halograph.kernels.cpu import simd
from halograph.kernels.csr import Csr, Hubs
from halograph.kernels.first_order import first_order
from halograph.kernels.ops import dropout
from halograph.kernels.ops.column_sums import column_sums
from halograph.runtime import buffers, threads
from halograph.runtime.context import current_runtime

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
        self.heads, self.by_entry = heads, bias is not None or options.ids is not None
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
        current_runtime().budget.make_room(
            self.value.nbytes, f"attention over {len(self.value):,} rows"
        )
        shared = (self.lanes, csr.columns, (of_rows, *self.scoring), self.mask, self.value, *rest)
        jobs = [(csr.rows, self.no_index)]
        jobs += [] if csr.hubs is None else [(csr.hubs.segments, csr.hubs.segment_rows)]
        outs: tuple[list[Tensor], list[Tensor]] = ([], [])
        with current_runtime().timeline.span("sparse", self.value.device):
            for (spans, rows), own in zip(jobs, outs, strict=False):
                own += [self.new(len(spans), width) for width in widths]
                spans.run_tiles(kernel, self.tiles, self.value.size(1), rows, *shared, *own)
        return outs

    def forward(self, csr: Csr, query: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        """The result, and the first three runs of `of_rows`."""
        widths = [self.value.size(1), 3 * self.heads]
        (out, of_rows), partial = self.run(
            additive_cpu.forward, csr, query, offset[None], widths=widths
        )
        if (hubs := csr.hubs) is not None:
            results, of_rows[hubs.rows, self.heads :] = _join_segments(hubs, *partial)
            out[hubs.rows] += results
        return out, of_rows

    def of_rows(self, query: Tensor, terms: Tensor) -> Tensor:
        """All four runs, from `softmax.row_terms`: shifted by its log, a sum is one."""
        out = self.new(len(query), 4 * self.heads)
        arrays = map(threads.as_array, (query, terms, out))
        threads.run_rows(additive_cpu.from_terms, len(out), out.numel(), *arrays)
        return out

    def by_rows(
        self, csr: Csr, of_rows: Tensor, grad: Tensor, *, has_dots: bool
    ) -> tuple[Tensor, Tensor]:
        """The queries' gradient, and `of_rows` with its last run, unless it `has_dots` already."""
        heads = self.heads
        (grad_query, whole), partial = self.run(
            additive_cpu.backward_by_rows, csr, of_rows, grad, has_dots, widths=[heads, 4 * heads]
        )
        whole = of_rows if has_dots else whole
        if (hubs := csr.hubs) is not None:
            sloped_dot, slopes, dot = hubs.combine(partial[1][:, : 3 * heads], "sum").chunk(3, 1)
            if not has_dots:
                whole[hubs.rows, 3 * heads :] = dot
            grad_query[hubs.rows] = sloped_dot - whole[hubs.rows, 3 * heads :] * slopes
        return grad_query, whole

    def by_columns(
        self, csr: Csr, of_rows: Tensor, grad: Tensor, for_bias: bool
    ) -> dict[str, Tensor]:
        places = csr.transposed_entries if self.by_entry else self.no_index
        grad_bias = self.new(len(places) if for_bias else 0, self.heads)
        grads, partial = self.run(
            additive_cpu.backward_by_columns, csr.transposed, of_rows, grad, places, grad_bias,
            widths=[self.heads, self.value.size(1)],
        )  # fmt: skip
        if (hubs := csr.transposed.hubs) is not None:
            for whole, segments in zip(grads, partial, strict=True):
                whole[hubs.rows] = hubs.combine(segments, "sum")
        return {"key": grads[0], "value": grads[1]} | ({"bias": grad_bias} if for_bias else {})


class _Additive(torch.autograd.Function):
    """With all of each row's entries at hand, the result need not be kept."""

    @staticmethod
    def forward(ctx: Any, csr: Csr, options: Any, *tensors: Any) -> Tensor:
        query, key, value, bias, offset = tensors
        out, of_rows = _Sweeps(options, key, value, bias).forward(csr, query, offset)
        ctx.csr, ctx.options = csr, options
        ctx.save_for_backward(of_rows, key, value, bias)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (of_rows, key, value, bias), grad = ctx.saved_tensors, grad.contiguous()
        for_bias, for_offset = ctx.needs_input_grad[-2:]
        sweeps = _Sweeps(ctx.options, key, value, bias)
        grad_query, of_rows = sweeps.by_rows(ctx.csr, of_rows, grad, has_dots=False)
        grads = sweeps.by_columns(ctx.csr, of_rows, grad, for_bias)
        grad_offset = column_sums(grad) if for_offset else None
        return None, None, grad_query, grads["key"], grads["value"], grads.get("bias"), grad_offset


def partial_attention(csr: Csr, operands: Any, options: Any) -> tuple[Tensor, Tensor]:
    """This and the next two are as in `attention`."""
    query, key, value, _, bias, *_ = operands
    sweeps = _Sweeps(options, key, value, bias)
    out, of_rows = sweeps.forward(csr, query, value.new_zeros(value.size(1)))
    _, shifts, shares = of_rows.chunk(3, 1)
    # A row without entries has a share of zero.
    return out, (shifts - shares.contiguous().log_()).nan_to_num_(torch.nan, -torch.inf, -torch.inf)


def along_rows(
    csr: Csr, operands: Any, options: Any, terms: Tensor, grad: Tensor
) -> dict[str, Tensor]:
    query, key, value, _, bias, *_ = operands
    sweeps = _Sweeps(options, key, value, bias)
    return {"query": sweeps.by_rows(csr, sweeps.of_rows(query, terms), grad, has_dots=True)[0]}


def along_columns(
    csr: Csr, operands: Any, options: Any, terms: Tensor, grad: Tensor, for_bias: bool
) -> dict[str, Tensor]:
    query, key, value, _, bias, *_ = operands
    sweeps = _Sweeps(options, key, value, bias)
    return sweeps.by_columns(csr, sweeps.of_rows(query, terms), grad, for_bias)


def _join_segments(hubs: Hubs, sums: Tensor, of_segments: Tensor) -> tuple[Tensor, Tensor]:
    """Each hub's result, and [hubs, 2 x heads]: its shifts and one over its sums."""
    _, shifts, totals = of_segments.chunk(3, 1)
    shift = hubs.combine(shifts, "max")
    factors = (shifts - shift.repeat_interleave(hubs.offsets.diff(), 0)).exp()
    share = hubs.combine(totals * factors, "sum").reciprocal()
    sums = hubs.combine(sums.unflatten(1, (factors.size(1), -1)) * factors[..., None], "sum")
    return (sums * share[..., None]).flatten(1), torch.cat([shift, share], 1)
