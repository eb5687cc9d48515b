"""Workers that an engine has started watch each other, through the group's key-value store.

The first to find a fault publishes it, and each then says so and exits: a thread that waits in
gloo cannot be interrupted. One thread talks to the store, and a second notices if that hangs.
"""

import json
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch.distributed as dist

from halograph.base.errors import HalographError
from halograph.cluster import group, heartbeat
from halograph.cluster.heartbeat import Beat, Observer
from halograph.cluster.outcome import has_lost_peer
from halograph.cluster.worker import current_worker

_CAUSE_SECONDS = 4 * heartbeat.SECONDS  # To find who is gone, once a connection has closed.


@contextmanager
def watched(timeout: float | None) -> Iterator[None]:
    """Collective."""
    watch = _Watch(timeout)
    try:
        yield
        watch.is_done = True
    except RuntimeError as error:
        if not has_lost_peer(str(error)):
            raise
        raise HalographError(watch.who_is_gone()) from error
    finally:
        watch.end()


class _Watch:
    def __init__(self, timeout: float | None) -> None:
        self._rank, self.is_done = group.rank(), False
        self._heartbeat = current_worker().group.heartbeat
        own = [socket.gethostname(), secrets.token_hex(8)]
        self._hosts, (job, *_) = zip(*group.all_gather_json(own), strict=True)
        self._keys = [f"halograph/{job}/{name}" for name in [*range(len(self._hosts)), "fault"]]
        # The group's own connection is busy while it waits for a key.
        self._store = dist.distributed_c10d._get_default_store().clone()  # type: ignore[attr-defined]
        self._store.multi_set([self._keys[self._rank], self._keys[-1]], ["null", ""])
        group.barrier()  # Reading a key waits until it is there.
        self._observer, self._ended = Observer(len(self._hosts), timeout), threading.Event()
        self._unanswered, self._has_store = 0.0, True
        self._threads = [threading.Thread(target=f, daemon=True) for f in (self._beat, self._guard)]
        for thread in self._threads:
            thread.start()

    def who_is_gone(self) -> str:
        time.sleep(_CAUSE_SECONDS)
        silent = self._observer.silent
        if self._has_store and max(silent) < 2 * heartbeat.SECONDS:
            return (
                "A worker returned while this one still needed it. Every worker must make the same "
                "collective calls in the same order."
            )
        rank = silent.index(max(silent)) if self._has_store or max(silent) else 0
        fault = f"Worker {rank} (on {self._hosts[rank]}) has died or failed. Its log has the cause."
        return self._publish(fault) if self._has_store and not self._unanswered > 2 else fault

    def end(self) -> None:
        self._ended.set()
        self._threads[0].join(_CAUSE_SECONDS)

    def _beat(self) -> None:
        try:
            while not self._ended.is_set():
                self._store.set(self._keys[self._rank], json.dumps(self._heartbeat.now()))
                *beats, published = self._store.multi_get(self._keys)
                self._unanswered = 0
                fault = self._observer.look([own and Beat(*own) for own in map(json.loads, beats)])
                if published or fault:
                    self._exit(published.decode() or self._publish(fault or ""))
                self._ended.wait(heartbeat.SECONDS)
            if self.is_done:
                self._store.set(self._keys[self._rank], json.dumps(Beat(0, None, True)))
        except RuntimeError:  # Its host may simply have finished.
            self._has_store = False

    def _guard(self) -> None:
        while not self._ended.wait(heartbeat.SECONDS):
            # Without the store, only a wait that never ends is a fault.
            is_blind = self._has_store or self._heartbeat.now().wait is not None
            self._unanswered = self._unanswered + heartbeat.SECONDS if is_blind else 0
            if self._unanswered > self._observer.most_silent + heartbeat.SECONDS:
                self._exit(
                    f"Worker {self._rank} has not reached the job's first machine for "
                    f"{self._observer.most_silent:g} s. Either it is cut off, or worker 0 is dead, "
                    "frozen or cut off."
                )

    def _publish(self, fault: str) -> str:
        """The first that any worker has found."""
        with suppress(RuntimeError):
            return self._store.compare_set(self._keys[-1], "", fault).decode()
        return fault

    def _exit(self, fault: str) -> NoReturn:
        print(f"Error: {fault}", file=sys.__stderr__, flush=True)
        time.sleep(2 * heartbeat.SECONDS)  # The store may live here, for the others to read.
        os._exit(1)
