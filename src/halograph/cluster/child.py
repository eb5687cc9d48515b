"""The program that each child of a local launch runs. `children` describes the protocol."""

import os
import pickle
import shutil
import signal
import sys
import threading
import time
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from halograph.base.errors import HalographError
from halograph.cluster import collector, job
from halograph.cluster.heartbeat import SECONDS, Heartbeat
from halograph.cluster.outcome import Raised, Returned
from halograph.cluster.stopping import TERMINAL_SIGNALS

# Closing a connection can discard its last bytes, so a worker that has returned waits this long
# for the others. It then leaves, which fails a peer that would wait for it for ever.
LINGER_SECONDS = 2.0


def main(rank: int, workers: int, descriptor: int, folder: Path) -> None:
    for number in TERMINAL_SIGNALS:  # The parent acts on them for all.
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, TERMINAL_SIGNALS)
    os.set_inheritable(descriptor, False)
    # A worker may be killed at any time, and what it has printed should not die with it.
    # Whole lines, even under PYTHONUNBUFFERED, so that no two workers' words mix.
    if sys.stdout is not None:
        sys.stdout.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    # PyG calls it on import, which the user can do nothing about.
    warnings.filterwarnings("ignore", "`torch.jit.script` is", FutureWarning)
    pipe = Connection(descriptor)
    sending, heartbeat = threading.Lock(), Heartbeat()
    threading.Thread(target=_beat, args=(heartbeat, pipe, sending), daemon=True).start()
    sys.argv = pickle.loads(_receive(pipe, folder))
    pickled = _receive(pipe, folder)
    released = threading.Thread(target=_receive, args=(pipe, folder), daemon=True)
    released.start()

    outcome: Returned | Raised
    try:
        with collector.paused():  # It imports torch, so it comes after the first beat.
            from halograph.cluster.worker import Worker, current_worker
        # Unpickling imports the user's modules, and one may call launch.
        with Worker(outer=current_worker()).entered():
            task = pickle.loads(pickled)
        del pickled
        place = job.Place(rank, workers, rank, workers)
        value = job.work(task, place, heartbeat, str(folder / "rendezvous"))
        outcome = Returned.of(value if rank == 0 else None)
    except SystemExit as request:
        error = HalographError(
            f"Worker {rank} called sys.exit({request.code!r}), which ends all workers. "
            "To finish early, return from the function on every worker."
        )
        outcome = Raised.of(error.with_traceback(request.__traceback__))
    except BaseException as error:
        outcome = Raised.of(error)
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    sending.acquire()  # For good: the parent reads no beat after the outcome.
    try:
        pipe.send(outcome)
    except OSError:
        _abandon(folder)
    released.join(LINGER_SECONDS if isinstance(outcome, Returned) else None)
    transports = current_worker().group.transports
    transports.abort_nccl()  # This GPU's work is done, and the other workers may never come.
    transports.close()


def _beat(heartbeat: Heartbeat, pipe: Connection, sending: threading.Lock) -> None:
    with suppress(OSError):
        while True:
            with sending:
                pipe.send(heartbeat.now())
            time.sleep(SECONDS)


def _receive(pipe: Connection, folder: Path) -> bytes:
    try:
        return pipe.recv_bytes()
    except (EOFError, OSError):
        _abandon(folder)


def _abandon(folder: Path) -> NoReturn:
    """The parent is dead: clear up in its place, and exit whatever the main thread is doing."""
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))
