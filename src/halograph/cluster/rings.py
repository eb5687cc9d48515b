"""Carrying bytes between the workers of one machine, through rings in shared memory.

A ring leads from one worker to another, and has a few slots. It is small, so it stays in the
cache, and its two copies cost little more than one. Each end passes the other a byte over a socket
for each slot that it has filled or emptied. An end so waits without spinning, and finds the
socket closed if the other has died.
"""

import ctypes
import mmap
import queue
import select
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future

from torch import Tensor

from halograph.cluster.outcome import RING_CLOSED

SLOTS = 4


class Ring:
    """One end of a ring."""

    def __init__(self, memory: mmap.mmap, bell: socket.socket, *, sends: bool) -> None:
        self.bell, self._memory, self._sends = bell, memory, sends
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._slot_bytes = len(memory) // SLOTS
        self._next = 0
        self._held = SLOTS if sends else 0  # Slots that the other end has handed over.

    def carry(self, message: Tensor) -> Iterator[bool]:
        """Send these bytes, or fill them. Yields whenever it must wait for its bell."""
        address, size = message.data_ptr(), message.nbytes
        for start in range(0, size, self._slot_bytes):
            if not self._held:
                yield True
                self._held = len(self.bell.recv(SLOTS))
                if not self._held:
                    raise ConnectionResetError
            own, slot = address + start, self._address + self._next * self._slot_bytes
            target, source = (slot, own) if self._sends else (own, slot)
            # NumPy would forbid the tensor to be resized, and torch would start a team of threads.
            ctypes.memmove(target, source, min(self._slot_bytes, size - start))
            self._next, self._held = (self._next + 1) % SLOTS, self._held - 1
            try:
                self.bell.send(b".", socket.MSG_NOSIGNAL)
            except ConnectionError:
                if self._sends:  # A sender, though, may leave once its last slot is filled.
                    raise

    def close(self) -> None:
        self.bell.close()
        self._memory.close()


Messages = list[tuple[Ring, Tensor]]


class Rings:
    """This worker's rings, by peer, and the thread that serves them, one transfer at a time."""

    def __init__(self, outgoing: dict[int, Ring], incoming: dict[int, Ring]) -> None:
        self.outgoing, self.incoming = outgoing, incoming
        self._queue: queue.SimpleQueue[tuple[Messages, Future[None]] | None] = queue.SimpleQueue()
        self._is_broken = False
        # An executor's thread would keep a failed process from exiting.
        threading.Thread(target=self._serve, name="halograph-rings", daemon=True).start()

    def start(self, messages: Messages) -> Future[None]:
        """Carry each ring's bytes in the background. It empties the list when it is done."""
        done: Future[None] = Future()
        self._queue.put((messages, done))
        return done

    def close(self) -> None:
        """Once the transfers under way have ended."""
        self._queue.put(None)

    def _serve(self) -> None:
        while transfer := self._queue.get():
            self._complete(*transfer)
        for ring in (*self.outgoing.values(), *self.incoming.values()):
            ring.close()

    def _complete(self, messages: Messages, done: Future[None]) -> None:
        try:
            if self._is_broken:  # The other rings have stopped in mid-message.
                raise ConnectionResetError
            _carry(messages)
        except Exception as error:
            self._is_broken = True
            is_lost = isinstance(error, ConnectionError)
            done.set_exception(RuntimeError(RING_CLOSED) if is_lost else error)
        else:
            messages.clear()  # So that the caller alone decides when its buffers are free.
            done.set_result(None)


def _carry(messages: Messages) -> None:
    started = {ring.bell.fileno(): ring.carry(message) for ring, message in messages}
    waiting = {bell: steps for bell, steps in started.items() if next(steps, False)}
    bells = select.poll()
    for bell in waiting:
        bells.register(bell, select.POLLIN)
    while waiting:
        for bell, _ in bells.poll():
            if not next(waiting[bell], False):
                bells.unregister(bell)
                del waiting[bell]
