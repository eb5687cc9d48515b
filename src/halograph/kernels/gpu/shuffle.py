import torch
import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.gpu.hashing import EXACT, shuffle

_BLOCK = 128


def shuffled(places: Tensor, count: int, key: Tensor) -> Tensor:
    out = torch.empty(len(places), dtype=torch.int64, device=places.device)
    if len(out):
        grid = (triton.cdiv(len(out), _BLOCK),)
        _shuffled[grid](places.contiguous(), len(out), count, key, out, _BLOCK, **EXACT)
    return out


@triton.jit(do_not_specialize=["size", "count"], do_not_specialize_on_alignment=["key"])
def _shuffled(
    places: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    key: tl.tensor,
    out: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    place = tl.load(places + at, mask=at < size, other=-1)
    live = (place >= 0) & (place < count)
    item = shuffle(place, live, count, tl.load(key))
    tl.store(out + at, tl.where(live, item, -1), mask=at < size)
