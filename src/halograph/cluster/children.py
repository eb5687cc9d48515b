"""The parent's side of a local launch: start the workers, watch them, and end them all.

Each child has one private pipe. The parent sends the job, and the child answers with beats and
then its outcome. A child that has failed keeps its connections open until it is killed, so that its
peers cannot report a closed connection ahead of the real cause. A child whose pipe closes has lost
its parent, and exits.
"""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any

from halograph.base.errors import HalographError
from halograph.cluster import bus_error, cores, heartbeat, stopping
from halograph.cluster.heartbeat import Beat, Observer
from halograph.cluster.job import Job
from halograph.cluster.outcome import Raised, Returned, dumps
from halograph.cluster.stopping import TERMINAL_SIGNALS

POLL_SECONDS = 0.2
# How long to look for the real cause after a worker reports that it lost a peer.
CAUSE_SECONDS = 1.0
# How long workers that have all returned get to flush their files and exit.
EXIT_SECONDS = 30.0


class Child:
    """One worker process, from its parent's side."""

    def __init__(self, rank: int, workers: int, folder: str, environment: dict[str, str]) -> None:
        self.rank = rank
        self.outcome: Returned | Raised | None = None
        self.beat: Beat | None = None
        self.died = False
        self.pipe, theirs = Pipe()
        with theirs:
            arguments = map(str, (rank, workers, theirs.fileno(), folder))
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "halograph.cluster.child", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
            )

    def send(self, message: bytes) -> None:
        with suppress(OSError):  # `check` will find that it has died.
            self.pipe.send_bytes(message)

    def check(self) -> None:
        """Take the child's outcome, or note its death, if either has come."""
        # The pipe alone would not tell: a process that the child forked can hold it open.
        exited = self.process.poll() is not None
        try:
            while self.outcome is None and self.pipe.poll():
                if isinstance(message := self.pipe.recv(), Beat):
                    self.beat = message
                else:
                    self.outcome, self.beat = message, Beat(0, None, is_done=True)
            self.died = exited and self.outcome is None
        except (EOFError, OSError):
            self.died = True

    def cause_of_death(self) -> HalographError:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(CAUSE_SECONDS)
        code = self.process.returncode
        if code is None or code >= 0:
            return HalographError(
                f"Worker {self.rank} exited with status {code} before its function returned."
            )
        message = f"Worker {self.rank} was killed by signal {-code} ({signal.strsignal(-code)})."
        if code == -signal.SIGKILL:
            message += (
                " The usual reason is that the machine ran out of memory: "
                "try a smaller model, fewer workers on this machine, or more machines."
            )
        if code == -signal.SIGBUS:
            message += f" {bus_error.CAUSE}"
        return HalographError(message)


def run_children(job: Job, workers: int) -> Any:
    """Run the job in new processes. Returns worker 0's value, or raises the first failure."""
    try:
        pickled = dumps(job)
    except Exception as error:
        raise HalographError(
            f"The function or its arguments cannot be sent to the workers: {error}. Create open "
            "files, locks and the like inside the function, and pass it paths and plain data."
        ) from error
    environment = _environment(job.threads, workers)
    with ExitStack() as stack:
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="halograph-", ignore_cleanup_errors=True)
        )
        children: list[Child] = []
        stack.callback(_remove_unfinished, Path(folder))
        stack.callback(_end, children)
        # Children inherit the block, until they come to ignore these signals.
        unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, TERMINAL_SIGNALS)
        try:
            for rank in range(workers):
                children.append(Child(rank, workers, folder, environment))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
        for child in children:
            child.send(pickle.dumps(sys.argv))
            child.send(pickled)
        del pickled
        _watch(children, Observer(workers, job.timeout))
        _release(children)
    assert isinstance(children[0].outcome, Returned)
    return pickle.loads(children[0].outcome.pickled)


def _remove_unfinished(folder: Path) -> None:
    """What killed workers have noted by `scratch.removed_if_killed`."""
    for link in folder.glob("*/*"):
        if link.name == "unfinished" and link.is_symlink():
            shutil.rmtree(link.readlink(), ignore_errors=True)


def _environment(threads: int, workers: int) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(os.fspath(entry) or os.curdir for entry in sys.path),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    for library in ("OMP", "MKL", "OPENBLAS"):
        environment[f"{library}_NUM_THREADS"] = str(threads)
    if threads * workers > cores.usable_cores():
        # A thread that spins while it waits takes the core from one that has work.
        environment.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    return environment


def _watch(children: list[Child], observer: Observer) -> None:
    """Return once all children have returned, or raise the first cause of a failure."""
    echo: tuple[int, Raised] | None = None
    deadline, next_look, is_told = float("inf"), 0.0, False
    while time.monotonic() < deadline and (running := [c for c in children if not c.outcome]):
        wait([child.pipe for child in running], POLL_SECONDS)
        if stopping.requested() and not is_told:
            is_told = True
            for child in running:
                child.process.terminate()
        if time.monotonic() >= next_look:
            next_look = time.monotonic() + heartbeat.SECONDS - POLL_SECONDS / 2
            if fault := observer.look([child.beat for child in children]):
                raise HalographError(fault)
        for child in running:
            child.check()
            if child.died and stopping.requested():  # It had yet to begin its work.
                raise stopping.Stopped
            if child.died:
                raise child.cause_of_death()
            if isinstance(child.outcome, Raised):
                if not child.outcome.lost_peer:
                    raise child.outcome.exception(child.rank)
                if echo is None:
                    echo, deadline = (child.rank, child.outcome), time.monotonic() + CAUSE_SECONDS
    if echo is None:
        return
    rank, raised = echo
    for child in children:
        if isinstance(child.outcome, Returned):
            raise HalographError(
                f"Worker {child.rank} returned while worker {rank} still needed it. Every worker "
                "must make the same collective calls (the model, hg.mean, backward, gather) in "
                "the same order: look for one that depends on hg.rank() or on a worker's own rows."
            ) from raised.exception(rank)
    raise raised.exception(rank)


def _release(children: list[Child]) -> None:
    for child in children:
        child.send(b"exit")
    deadline = time.monotonic() + EXIT_SECONDS
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(max(0, deadline - time.monotonic()))


def _end(children: list[Child]) -> None:
    # All get the signal before any is waited for, so that none sees its peers go.
    for child in children:
        child.process.kill()
    for child in children:
        child.process.wait()
        child.pipe.close()
