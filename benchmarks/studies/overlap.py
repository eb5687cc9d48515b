"""How much of the transfer time local work hides, on a slow link. Needs root."""

import json
import re
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

import halograph as hg
from benchmarks.process import background
from benchmarks.rows import BenchmarkError, Rules
from benchmarks.studies import link
from benchmarks.studies.workload import Workload
from halograph.cluster import group

WIRE_SHARE = 0.5  # The wire time to aim for, over the time of compute.
CALIBRATION_EPOCHS = 3


def hidden(inputs: dict, rules: Rules, rounds: int, model: str) -> Iterator[dict]:
    logs = [rules.out / f"overlap-{rank}.log" for rank in range(2)]
    command = [sys.executable, "-m", __name__, inputs["store"], rounds, model]
    environment = {"WORLD_SIZE": "2", "MASTER_ADDR": link.ADDRESSES[0], "MASTER_PORT": "29500"}
    environment |= {f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS")}
    environment |= {"GLOO_SOCKET_IFNAME": link.DEVICE}
    with link.namespaces() as names, ExitStack() as stack:
        workers = []
        for rank, name in enumerate(names):
            inside = ["ip", "netns", "exec", name, *command]
            started = background(logs[rank], inside, RANK=str(rank), **environment)
            workers.append(stack.enter_context(started))
        deadline = time.monotonic() + rules.timeout
        while (codes := [worker.poll() for worker in workers]) != [0, 0]:
            if any(codes) or time.monotonic() > deadline:
                raise BenchmarkError(f"The workers' exit statuses are {codes}. See {logs[0]}.")
            time.sleep(0.2)
    yield json.loads(re.search(r"(?m)^\{.*\}$", logs[0].read_text())[0])


def _measure(store: str, rounds: int, model: str) -> dict:
    load = Workload(store, None, model)
    load.epoch()  # Builds the plans, and sends the input features once.
    before = link.bytes_sent()
    compute = np.median([max(load.epoch().busy) for _ in range(CALIBRATION_EPOCHS)])
    # Both directions run at once, so the fuller one sets the time.
    sent = group.all_gather([link.bytes_sent() - before]).max() / CALIBRATION_EPOCHS
    rate = sent / (WIRE_SHARE * compute)
    fast, slow = [], []
    for _ in range(rounds):
        with link.throttled(rate):
            group.barrier()
            slow.append(load.epoch())
            group.barrier()  # Removing the throttle drops what it still holds.
        group.barrier()
        fast.append(load.epoch())
    wire = sent / rate
    computing = np.median([np.add(t.forward["compute"], t.backward["compute"]) for t in fast], 0)
    slow, fast = (np.array([each.seconds for each in epochs]) for epochs in (slow, fast))
    low, high = np.quantile(1 - (slow - fast) / wire, [0.25, 0.75])
    return {
        "Link, Gbit/s": f"{8e-9 * rate:.2f}",
        "Fast and slow epoch, s": f"{np.median(fast):.3f}, {np.median(slow):.3f}",
        "Transfer over compute": f"{wire / computing.max():.2f}",
        "Hidden": f"{1 - (np.median(slow) - np.median(fast)) / wire:.0%}",
        "Quartiles": f"{low:.0%} to {high:.0%}",
    }


if __name__ == "__main__":
    store, rounds, model = sys.argv[1:]
    print(json.dumps(hg.launch(_measure, store, int(rounds), model, device="cpu", threads=1)))
