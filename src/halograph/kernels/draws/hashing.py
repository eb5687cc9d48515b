"""Random numbers as pure functions of a key and a counter, so that anyone can draw any of them."""

import hashlib
from typing import Any

import numpy as np
from numba import njit

from halograph.kernels.jit import kernel

ROUNDS = 6


def key_of(*parts: object) -> int:
    """63 bits, from integers and strings."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


@njit(inline="always")
def mix(key: Any, counter: Any) -> Any:
    """64 bits: output number `counter` of the SplitMix64 generator whose seed is `key`."""
    h = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    h = (h ^ h >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    h = (h ^ h >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return h ^ h >> np.uint64(31)


@kernel
def mix_each(keys: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """In place of the `keys`."""
    for at in range(len(keys)):
        keys[at] = mix(keys[at], counters[at])
    return keys


@njit(inline="always")
def fraction(bits: Any) -> float:
    """Strictly between 0 and 1."""
    return (np.int64(bits >> np.uint64(12)) + 0.5) * 2.0**-52


@njit(inline="always")
def below(bits: Any, count: int) -> int:
    """From 0 to `count` - 1."""
    return int(fraction(bits) * count)


@kernel
def shuffled(first: int, stop: int, count: int, key: int) -> np.ndarray:
    """Items `first` to `stop` of a permutation of `count` things, which is never held whole."""
    half, out = half_bits(count), np.empty(stop - first, np.int64)
    for at in range(first, stop):
        out[at - first] = permuted(at, count, half, key)
    return out


@njit(inline="always")
def half_bits(count: int) -> int:
    half = 2
    while 1 << 2 * half < count:
        half += 1
    return half


@njit(inline="always")
def permuted(item: int, count: int, half: int, key: Any) -> int:
    """A Feistel network permutes 4 ** `half` things, and is applied until it lands in range."""
    mask, moved = (1 << half) - 1, item
    while True:
        left, right = moved >> half, moved & mask
        for turn in range(ROUNDS):
            noise = int(np.int64(mix(key, right * ROUNDS + turn) & np.uint64(mask)))
            left, right = right, left ^ noise
        moved = left << half | right
        if moved < count:
            return moved
