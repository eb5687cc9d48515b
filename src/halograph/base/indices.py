"""Arrays of indices: how wide they must be, and the order that sorts them."""

import numpy as np

INT32_LIMIT = 2**31 - 1


def index_dtype(count: int) -> type[np.signedinteger]:
    """The narrowest type that indexes `count` things."""
    return np.int32 if count <= INT32_LIMIT else np.int64


def sort_stably(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The stable order that sorts numbers from 0, and the numbers in that order."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        order = np.argsort(keys, kind="stable")
        return order, keys[order]
    packed = keys.astype(np.int64, copy=False) << bits
    packed |= np.arange(len(keys))
    packed.sort()  # NumPy sorts several times as fast as it ranks.
    order = packed & (1 << bits) - 1
    packed >>= bits
    return order, packed


def order_of(major: np.ndarray, minor: np.ndarray) -> np.ndarray:
    """The stable order that sorts pairs of numbers from 0."""
    high, low = (int(keys.max(initial=0)).bit_length() for keys in (major, minor))
    if high + low > 63:
        return np.lexsort((minor, major))
    return sort_stably(major.astype(np.int64) << low | minor)[0]
