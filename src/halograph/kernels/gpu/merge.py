import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.csr import Csr
from halograph.kernels.gpu.launch import OPTIONS, block_shape


def merge_softmax(csr: Csr, partial: Tensor, logs: Tensor, out: Tensor, log_sums: Tensor) -> None:
    heads = log_sums.size(1)
    c = out.size(1) // heads
    c_block = triton.next_power_of_2(c)
    rows, warps = block_shape(c, c_block, (partial, out))
    _merge[(triton.cdiv(len(out), rows), heads)](
        csr.indptr, len(out), csr.columns, partial, logs, out, log_sums,
        HEADS=heads, C=c, C_BLOCK=c_block, ROWS=rows, num_warps=warps, **OPTIONS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _merge(
    indptr: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    partial: tl.tensor,
    partial_logs: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    HEADS: tl.constexpr,
    C: tl.constexpr,
    C_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A row has at most one entry for each worker, so rows go in their order, and hubs whole."""
    i = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    start = tl.load(indptr + i, mask=i < count, other=0)
    length = (tl.load(indptr + i + 1, mask=i < count, other=0) - start).to(tl.int32)
    own, real, channels = i * HEADS + tl.program_id(1), length > 0, tl.arange(0, C_BLOCK)[None, :]
    log_sum = tl.load(log_sums + own, mask=real, other=0)
    running = tl.load(out + own * C + channels, mask=real & (channels < C), other=0)
    step, longest = 0, tl.max(length)
    while step < longest:
        live = step < length
        j = tl.load(columns + start + step, mask=live, other=0).to(tl.int64)
        other = j * HEADS + tl.program_id(1)
        log = tl.load(partial_logs + other, mask=live, other=float("-inf"))
        result = tl.load(partial + other * C + channels, mask=live & (channels < C), other=0)
        adds = log != float("-inf")
        top = tl.where(adds, tl.maximum(log_sum, log), 0)
        kept, added = tl.exp(tl.where(adds, log_sum - top, 0)), tl.exp(log - top)
        running = running * (kept / (kept + added)) + result * (added / (kept + added))
        log_sum = tl.where(adds, top + tl.log(kept + added), log_sum)
        step += 1
    # Several threads read each log-sum before one of them writes it.
    tl.debug_barrier()
    tl.store(out + own * C + channels, running, mask=real & (channels < C))
    tl.store(log_sums + own, log_sum, mask=real)
