"""The random numbers of `draws.hashing`, bit for bit. Keys and counters broadcast."""

import triton
import triton.language as tl

from halograph.kernels.draws import hashing

EXACT = {"enable_fp_fusion": False}  # For a kernel that must round each step as the CPU does.
_ROUNDS = tl.constexpr(hashing.ROUNDS)


@triton.jit
def mix(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """uint64, from integers of any type."""
    step = (tl.cast(counter, tl.uint64) + 1) * tl.full((), 0x9E3779B97F4A7C15, tl.uint64)
    h = tl.cast(key, tl.uint64) + step
    h = (h ^ (h >> 30)) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    h = (h ^ (h >> 27)) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    return h ^ (h >> 31)


@triton.jit
def fraction(bits: tl.tensor) -> tl.tensor:
    """float64, strictly between 0 and 1."""
    return ((bits >> 12).to(tl.int64).to(tl.float64) + 0.5) * 2.0**-52


@triton.jit
def below(bits: tl.tensor, count: tl.tensor) -> tl.tensor:
    """int64, from 0 to `count` - 1."""
    return (fraction(bits) * tl.cast(count, tl.float64)).to(tl.int64)


@triton.jit
def shuffle(items: tl.tensor, live: tl.tensor, count: tl.tensor, key: tl.tensor) -> tl.tensor:
    """int64: these items of a permutation of `count` things. The live ones must be in range."""
    one = tl.full((), 1, tl.int64)
    half = one + 1
    while (one << 2 * half) < count:
        half += 1
    return permuted(items, live, count, half, key)


@triton.jit
def permuted(
    items: tl.tensor, live: tl.tensor, count: tl.tensor, half: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """As `shuffle`, where each item may have its own count, with its `half_bits`."""
    mask, item, pending = (tl.full((), 1, tl.int64) << half) - 1, items.to(tl.int64), live
    while tl.max(pending.to(tl.int32)) > 0:
        left, right = item >> half, item & mask
        for turn in tl.static_range(_ROUNDS):
            left, right = right, left ^ (mix(key, right * _ROUNDS + turn).to(tl.int64) & mask)
        item = tl.where(pending, (left << half) | right, item)
        pending = pending & (item >= count)
    return item
