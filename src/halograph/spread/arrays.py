"""Writes through NumPy, which reach the tensor that the array came from.

In torch, `x.numpy()` shares the memory of `x`. Of a spread tensor it is a gathered copy, and no
version counts a write to it. So whatever next takes that memory first compares checksums.
"""

import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.spread.versions import Version, version_of


@dataclass
class _Array:
    whole: Tensor  # It shares the array's memory, and outlives it.
    local: Tensor  # In the memory that the array stands for.
    write: Callable[[Tensor], object]
    # As they were when the two last agreed.
    checksum: int
    version: Version


class Arrays(dict[int, dict[int, _Array]]):
    """Those of one graph, by the memory that they stand for and then by their number."""

    def __init__(self) -> None:
        self._count = 0
        self._ended: dict[int, int] = {}  # The memory of each that has left a write behind.

    def issue(self, whole: Tensor, local: Tensor, write: Callable[[Tensor], object]) -> np.ndarray:
        """Collective: `whole` as an array. `write(whole)` passes a change on to `local`."""
        self._settle_ended()
        whole = whole.contiguous()
        array, memory, number = whole.numpy(), _memory_of(local), self._count
        self._count += 1
        known = _Array(whole, local, write, _checksum(whole), version_of(local))
        self.setdefault(memory, {})[number] = known
        weakref.finalize(array, self._end, memory, number).atexit = False
        return array

    def settle(self, local: Tensor) -> None:
        """Pass on what has been written to the arrays that stand for this tensor's memory."""
        if torch._C._has_storage(local):
            memory = _memory_of(local)
            for number in list(self.get(memory, ())):
                self._settle(memory, number)

    def _settle(self, memory: int, number: int) -> None:
        if (array := self.get(memory, {}).get(number)) is None:
            return
        if number in self._ended:
            self._forget(memory, number)
        if (checksum := _checksum(array.whole)) == array.checksum:
            return
        array.checksum = checksum
        if version_of(array.local) != array.version:
            raise HalographError(
                "An array from .numpy() and its spread tensor have both been changed, and one "
                "change would undo the other. Take the array after the tensor's last change, or "
                "use .numpy().copy()."
            )
        with torch.inference_mode(False), torch.no_grad():
            array.write(array.whole)
        array.version = version_of(array.local)

    def _end(self, memory: int, number: int) -> None:
        """Workers may collect an array at different times, so nothing is written here."""
        array = self[memory][number]
        if _checksum(array.whole) == array.checksum:
            self._forget(memory, number)
        else:
            self._ended[number] = memory

    def _settle_ended(self) -> None:
        """Collective. Their tensors may never be used again, and would be kept for good."""
        if group.all_reduce_any(bool(self._ended)):
            ended = {number for own in group.all_gather_json(list(self._ended)) for number in own}
            memories = {n: memory for memory, own in self.copy().items() for n in list(own)}
            for number in sorted(ended & memories.keys()):
                self._settle(memories[number], number)

    def _forget(self, memory: int, number: int) -> None:
        self._ended.pop(number, None)
        del self[memory][number]
        if not self[memory]:
            del self[memory]


def _memory_of(local: Tensor) -> int:
    return local.untyped_storage()._cdata


def _checksum(whole: Tensor) -> int:
    return zlib.crc32(whole.numpy().data)
