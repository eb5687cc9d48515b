"""Arrays of indices: how wide they must be, and the order that sorts them."""

import numpy as np

INT32_LIMIT = 2**31 - 1


def index_dtype(count: int) -> type[np.signedinteger]:
    """The narrowest type that indexes `count` things."""
    return np.int32 if count <= INT32_LIMIT else np.int64


def order_of(*keys: np.ndarray) -> np.ndarray:
    """The stable order that sorts by the first of `keys`, then by the next. None is negative."""
    count = len(keys[0])
    widths, low = [int(key.max(initial=0)).bit_length() for key in keys], count.bit_length()
    if sum(widths) + low > 63:
        return np.lexsort(keys[::-1])
    packed = keys[0].astype(np.int64)
    for key, width in zip([*keys[1:], np.arange(count)], [*widths[1:], low], strict=True):
        packed <<= width
        packed |= key
    packed.sort()  # NumPy sorts several times as fast as it ranks.
    packed &= (1 << low) - 1
    return packed
