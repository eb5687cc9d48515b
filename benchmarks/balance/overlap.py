"""How much of the transfer time local work hides, on a slow link. Needs root."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import halograph as hg
from benchmarks.balance import link
from benchmarks.balance.table import listed, table
from benchmarks.balance.workload import Workload
from halograph.cluster import group
from halograph.tasks.profile import Timings

WIRE_SHARE = 0.5  # The wire time to aim for, over the time of compute.
CALIBRATION_EPOCHS = 3
TIMEOUT_SECONDS = 1800


def run(store: Path, rounds: int, model: str) -> str:
    with link.namespaces() as names, ExitStack() as stack:
        workers = []
        for rank, name in enumerate(names):
            workers.append(stack.enter_context(_start(name, rank, [store, str(rounds), model])))
            stack.callback(workers[-1].kill)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while (codes := [worker.poll() for worker in workers]) != [0, 0]:
            if any(codes) or time.monotonic() > deadline:
                sys.exit(f"The workers did not finish. Their exit statuses: {codes}.")
            time.sleep(0.2)
        return workers[0].stdout.read().strip()


def _start(namespace: str, rank: int, arguments: list) -> subprocess.Popen:
    environment = os.environ | {
        "RANK": str(rank),
        "WORLD_SIZE": "2",
        "MASTER_ADDR": link.ADDRESSES[0],
        "MASTER_PORT": "29500",
        "GLOO_SOCKET_IFNAME": link.DEVICE,
        **{f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS")},
    }
    command = ["ip", "netns", "exec", namespace, sys.executable, "-m", __name__, *arguments]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def _measure(store: Path, rounds: int, model: str) -> str:
    load = Workload(store, model=model)
    load.epoch()  # Builds the plans, and sends the input features once.
    before = link.bytes_sent()
    compute = np.median([max(load.epoch().busy) for _ in range(CALIBRATION_EPOCHS)])
    # Both directions run at once, so the fuller one sets the time.
    sent = group.all_gather([link.bytes_sent() - before]).max() / CALIBRATION_EPOCHS
    rate = sent / (WIRE_SHARE * compute)
    fast, slow = [], []
    for _ in range(rounds):
        with link.throttled(rate):
            _barrier()
            slow.append(load.epoch())
            _barrier()  # Removing the throttle drops what it still holds.
        _barrier()
        fast.append(load.epoch())
    return f"{model} on {store.stem}: " + _report(fast, slow, sent, rate)


def _barrier() -> None:
    group.all_gather([0])


def _report(fast: list[Timings], slow: list[Timings], sent: float, rate: float) -> str:
    rows = [
        [name, f"{np.median([t.seconds for t in epochs]):.3f}"]
        + [listed(_column(epochs, kind), ".3f") for kind in ("compute", "transfer", "waiting")]
        for name, epochs in (("Unthrottled", fast), (f"{8e-9 * rate:.2f} Gbit/s", slow))
    ]
    wire = sent / rate
    slow_seconds, fast_seconds = (np.array([t.seconds for t in epochs]) for epochs in (slow, fast))
    hidden = 1 - (np.median(slow_seconds) - np.median(fast_seconds)) / wire
    low, high = np.quantile(1 - (slow_seconds - fast_seconds) / wire, [0.25, 0.75])
    profiled = 1 - _column(slow, "waiting") / _column(slow, "transfer")
    lines = [
        f"{sent / 1e6:.1f} MB per epoch in the fuller direction, so {wire:.3f} s on the slow wire: "
        f"{wire / _column(fast, 'compute').max():.2f} of compute. Medians of {len(slow)} epochs.\n",
        table(["Link", "Epoch, s", "Compute, s", "Transfer, s", "Waiting, s"], rows),
        f"\n- Hidden, as 1 - (slow epoch - fast epoch) / wire time: {hidden:.0%} "
        f"(quartiles of the pairs: {low:.0%} to {high:.0%}).",
        f"- Hidden, as each worker's 1 - waiting / transfer: {listed(profiled, '.0%')}. "
        "Waiting for a slower worker counts against it.",
    ]
    return "\n".join(lines)


def _column(epochs: list[Timings], kind: str) -> np.ndarray:
    """[workers]: the median over both passes together."""
    return np.median([np.add(t.forward[kind], t.backward[kind]) for t in epochs], axis=0)


if __name__ == "__main__":
    store, rounds, model = sys.argv[1:]
    print(hg.launch(_measure, Path(store), int(rounds), model, device="cpu", threads=1) or "")
