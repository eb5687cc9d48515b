import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.gpu.gather import address
from halograph.kernels.gpu.hashing import EXACT, shuffle
from halograph.kernels.ops.gather import Tiered

_BLOCK = 32  # One warp, which leaves its loop as soon as its own items are in range.


def draw_triples(
    triples: Tiered, numbers: Tensor, size: int, negatives: int, entities: int, relations: int
) -> tuple[Tensor, Tensor]:
    ids, kinds = numbers.new_empty(2 * size + negatives), numbers.new_empty(2 * size)
    _draw[(triton.cdiv(max(size, negatives), _BLOCK),)](
        triples, numbers, triples.shape[0], size, negatives, entities, relations,
        ids, kinds if size else ids, _BLOCK, num_warps=1, **EXACT,
    )  # fmt: skip
    return ids, kinds


@triton.jit(do_not_specialize=["count", "size", "negatives", "entities", "relations"])
def _draw(
    triples: tl.tuple,
    numbers: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    negatives: tl.tensor,
    entities: tl.tensor,
    relations: tl.tensor,
    ids: tl.tensor,
    kinds: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real = at < size
    chosen = shuffle(tl.load(numbers) + at, real, count, tl.load(numbers + 1))
    triple = address(triples, chosen, real, 3)
    relation = tl.load(triple + 1, mask=real, other=0).to(tl.int64)
    tl.store(ids + at, tl.load(triple, mask=real), mask=real)
    tl.store(ids + size + at, tl.load(triple + 2, mask=real), mask=real)
    tl.store(kinds + at, relation, mask=real)
    tl.store(kinds + size + at, relation + relations, mask=real)
    real = at < negatives
    tl.store(ids + size + size + at, shuffle(at, real, entities, tl.load(numbers + 2)), mask=real)
