"""Real workers that stay up between tests, because starting one takes seconds."""

import os
import pickle
import queue
import sys
import tempfile
import threading
import time
import warnings
from contextlib import closing, suppress
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path
from socket import AF_UNIX, socket

import cloudpickle

import halograph as hg
from halograph.cluster.outcome import Raised

TESTS = Path(__file__).parent
START_SECONDS = 120
# After one worker has raised, how long the others get to finish before the pool counts as broken.
STRAGGLER_SECONDS = 2


def send_tests_by_value():
    """Workers cannot import test modules under the names that pytest gives them."""
    for name, module in list(sys.modules.items()):
        file = Path(vars(module).get("__file__") or "/") if module else Path("/")
        is_test = file.name.startswith(("test_", "conftest")) and file.is_relative_to(TESTS)
        if is_test and module.__name__ == name:
            cloudpickle.register_pickle_by_value(module)


def serve(address):
    """Run jobs on this worker until told to stop."""
    import torch

    from halograph.cluster.gradients import GradientSync
    from halograph.cluster.worker import Worker, current_worker

    connection = Client(address, "AF_UNIX")
    connection.send(hg.rank())

    def receive():
        # A thread of its own, so that closing the connection also ends a worker that is stuck.
        with suppress(EOFError, OSError):
            while True:
                jobs.put(connection.recv_bytes())
        os._exit(0)

    jobs = queue.SimpleQueue()
    threading.Thread(target=receive, daemon=True).start()
    while True:
        message = jobs.get()
        try:
            function, args, filters = pickle.loads(message)
            torch.manual_seed(0)
            # A new worker, as in a new launch: but no test's leaves carry over.
            outer, place = current_worker(), (hg.rank(), hg.num_workers(), hg.device())
            fresh = Worker(*place, heartbeat=outer.group.heartbeat, outer=outer)
            fresh.gradients = GradientSync(fresh.group)
            with closing(fresh), fresh.entered(), warnings.catch_warnings():
                warnings.filters[:] = filters
                value = function(*args)
            reply = cloudpickle.dumps(value if hg.rank() == 0 else None)
        except BaseException as error:
            reply = Raised.of(error)
        connection.send(reply)


class Pool:
    """`workers` processes from one `hg.launch`, each fed through a private Unix socket."""

    def __init__(self, workers, device):
        self._device = device
        self.broken = False
        self._connections = {}
        self._ending = None
        with tempfile.TemporaryDirectory() as folder, socket(AF_UNIX) as listener:
            address = f"{folder}/pool"
            listener.bind(address)
            listener.listen()
            self._thread = threading.Thread(target=self._launch, args=(address, workers))
            self._thread.daemon = True
            self._thread.start()
            deadline = time.monotonic() + START_SECONDS
            while len(self._connections) < workers:
                if not self._thread.is_alive() or time.monotonic() > deadline:
                    self.close()
                    raise RuntimeError("The pool's workers did not start.") from self._ending
                if wait([listener], 0.2):
                    connection = Connection(listener.accept()[0].detach())
                    self._connections[connection] = connection.recv()

    def _launch(self, address, workers):
        try:
            hg.launch(serve, address, workers=workers, device=self._device, threads=1)
        except Exception as error:
            self._ending = error

    def run(self, function, args, seconds):
        """Worker 0's value of `function(*args)`, or the first exception of any worker."""
        send_tests_by_value()
        message = cloudpickle.dumps((function, args, warnings.filters))
        self.broken = True  # Until every worker has answered.
        for connection in self._connections:
            connection.send_bytes(message)
        replies, failures = {}, []
        pending = dict(self._connections)
        deadline = time.monotonic() + seconds
        while pending and (ready := wait(list(pending), max(0, deadline - time.monotonic()))):
            for connection in ready:
                rank = pending.pop(connection)
                try:
                    replies[rank] = connection.recv()
                except (EOFError, OSError):
                    self._thread.join(START_SECONDS)
                    raise self._ending from None
                if isinstance(replies[rank], Raised):
                    failures.append(replies[rank].exception(rank))
                    deadline = min(deadline, time.monotonic() + STRAGGLER_SECONDS)
        # Workers that all failed alike stopped at the same point, and are still in step.
        endings = {reply.summary if isinstance(reply, Raised) else "" for reply in replies.values()}
        self.broken = bool(pending) or len(endings) > 1
        if failures:
            raise failures[0]
        if pending:
            raise TimeoutError(f"Workers {sorted(pending.values())} took over {seconds} s.")
        return pickle.loads(replies[0])

    def close(self):
        for connection in self._connections:
            connection.close()
        self._thread.join(START_SECONDS)
