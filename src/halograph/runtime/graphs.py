"""A step as CUDA graphs, and the host's small part in each replay.

While a step is captured its Python runs once, and neither the card nor the host's counters move.
So a capture that fails leaves no trace, and the step can run as if nobody had tried.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Action = Callable[[], object]
ReadNumbers = Callable[[], Sequence[float]]

_NUMBERS_BYTES = 2**13
_ALIGNMENT = 16  # Triton compiles a kernel anew for a pointer with less.


class Uncapturable(Exception):
    """Its message completes "not captured, since ..."."""


class StepGraph:
    """It is cut into pieces where the host must act between two kernels, as for a collective.

    It shares memory with the graph `beside` it, so use one's results before replaying the other.
    """

    def __init__(self, device: torch.device, beside: "StepGraph | None" = None) -> None:
        # A pool and a stream go together. torch reuses memory only on the stream that freed it, and
        # a stream's workspace for cuBLAS lies in the pool of its first capture.
        self._pool: Any = beside._pool if beside else torch.cuda.graph_pool_handle()
        self._stream: torch.cuda.Stream = beside._stream if beside else torch.cuda.Stream(device)
        self.kept: list[object] = []  # A graph has only the addresses of what it reads.
        self._before: list[Action] = []
        self._pieces: list[Action] = []
        self._open: torch.cuda.CUDAGraph | None = None
        self._numbers = torch.empty(_NUMBERS_BYTES, dtype=torch.uint8, device=device)
        self._staged, self._used = np.zeros(_NUMBERS_BYTES, np.uint8), 0

    def capture(self, step: Callable[[], Tensor]) -> Tensor:
        """The tensor in which each replay leaves the result of `step`."""
        self._stream.wait_stream(torch.cuda.current_stream())
        # Only the thread that began a piece may end it, so the backward pass stays in this one.
        with torch.cuda.stream(self._stream), torch.autograd.set_multithreading_enabled(False):
            self._begin()
            try:
                with _OnCardAlone():
                    result = step()
            except BaseException:
                with suppress(RuntimeError):
                    self._end()
                raise
            self._end()
        # Beginning a capture resets the generator's state, on that stream.
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def replay(self) -> None:
        for action in self._before:
            action()
        if self._used:
            # New memory each time, since the card may be many steps behind.
            staged = torch.empty(self._used, dtype=torch.uint8, device="cpu", pin_memory=True)
            staged.numpy()[:] = self._staged[: self._used]
            self._numbers[: self._used].copy_(staged, non_blocking=True)
        for piece in self._pieces:
            piece()

    def add_numbers(self, read: ReadNumbers, dtype: torch.dtype) -> Tensor:
        place = slice(self._used, self._used + len(read()) * dtype.itemsize)
        self._used = place.stop + -place.stop % _ALIGNMENT
        if self._used > _NUMBERS_BYTES:
            raise Uncapturable("too many of its numbers change from step to step")
        staged = self._staged[place].view(str(dtype).removeprefix("torch."))
        self._before.append(lambda: np.copyto(staged, read()))
        return self._numbers[place].view(dtype)

    def add_before(self, action: Action) -> None:
        self._before.append(action)

    def add_between(self, action: Action) -> None:
        self._end()
        self._pieces.append(action)
        self._begin()

    def _begin(self) -> None:
        self._open = torch.cuda.CUDAGraph()
        # The heartbeat's thread and NCCL's go on asking about their events.
        self._open.capture_begin(self._pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        piece, self._open = self._open, None
        if piece is None:
            return
        try:
            with warnings.catch_warnings():  # A step may be refused before its first kernel.
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                piece.capture_end()
        except RuntimeError:
            with suppress(RuntimeError):  # Before 2.13, torch's allocator takes it to go on.
                torch.cuda.memory._cuda_endAllocateToPool(self._stream.device.index, self._pool)
            raise
        self._pieces.append(piece.replay)


class _OnCardAlone(TorchDispatchMode):
    """CUDA would capture a copy from pinned memory, but not the host's work that fills it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable or func is torch.ops.aten._to_copy.default:
            moves = func.overloadpacket in (torch.ops.aten.copy_, torch.ops.aten._to_copy)
            tensors = tree_leaves(args if moves else args[0] if args else ())
            places = [tensor.device for tensor in tensors if isinstance(tensor, Tensor)]
            places += [kwargs["device"]] if kwargs.get("device") else []
            if any(place.type == "cpu" for place in places):
                raise Uncapturable("the host has a part in it")
        return func(*args, **kwargs)
