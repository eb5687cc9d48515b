import torch
import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.gpu.launch import OPTIONS

_BLOCK = 1024


def checked_ids(ids: Tensor, least: int, count: int, halted: Tensor, culprit: Tensor) -> Tensor:
    ids = ids.contiguous()
    out = torch.empty_like(ids)
    if len(ids):
        grid = (triton.cdiv(len(ids), _BLOCK),)
        _check[grid](ids, out, len(ids), least, count, halted, culprit, _BLOCK, **OPTIONS)
    return out


@triton.jit(do_not_specialize=["size", "least", "count"])
def _check(
    ids: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    least: tl.tensor,
    count: tl.tensor,
    halted: tl.tensor,
    culprit: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    given = tl.load(ids + at, mask=at < size, other=0)
    is_bad = (given < least) | (given >= count)
    tl.store(out + at, tl.where(is_bad, -1, given), mask=at < size)
    # All bad ids write to one place, and any of them will do.
    tl.store(halted + at * 0, is_bad, mask=is_bad)
    tl.store(culprit + at * 0, given, mask=is_bad)
