"""`halograph plan` against real runs, in turns: python -m benchmarks.plan_accuracy STORE."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest import mock

import halograph as hg
from halograph.cluster.worker import current_worker
from halograph.runs.settings import Settings
from halograph.tasks.run import run_task

WARM_UP = 2  # Epochs that make plans and fill the pool.


def train(path, settings, folder):
    """Each worker's measurements of what `halograph train` runs, but without later moves."""
    from halograph.cluster import group
    from halograph.tasks.trainer import Trainer

    step, cpu, found = Trainer.__call__, [], {}

    def counted(*args):
        sent, started = current_worker().group.bytes_sent.total(), time.process_time()
        loss = step(*args)
        cpu.append(time.process_time() - started)
        found["epoch_bytes_sent"] = current_worker().group.bytes_sent.total() - sent
        return loss

    with (
        mock.patch.object(Trainer, "__call__", counted),
        mock.patch.object(hg.Shard, "rebalance", autospec=True, return_value=False) as rebalance,
    ):
        run_task(hg.open(path), settings, folder if hg.rank() == 0 else None)
    # Not getrusage, whose peak a child inherits from its parent.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    found |= {"peak_bytes": 1024 * int(peak[1]), "cpu_seconds": median(cpu[WARM_UP:])}
    # Only now, since attention would not hold these routes.
    shard = rebalance.call_args.args[0]
    found["rows_sent"] = sum(shard._adjacency.routes.stages.exchange.send_counts)
    return group.all_gather_json(found)


def measure(path, options, epochs, eval_every):
    """Each worker's measurements, and the median seconds of a steady epoch."""
    settings = Settings(**options, epochs=epochs, eval_every=eval_every)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        resources = {"workers": settings.workers, "threads": settings.threads, "device": "cpu"}
        workers = hg.launch(train, path, settings, folder, **resources)
        lines = (folder / "metrics.jsonl").read_text().splitlines()
    return workers, median(json.loads(line)["seconds"] for line in lines[WARM_UP:])


def predict(path, options):
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "halograph", "plan", path, "--json", *flags]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def compare(plan, workers, seconds):
    """Each figure's predicted and measured value."""
    figures = {}
    for rank, (planned, real) in enumerate(zip(plan["per_worker"], workers, strict=True)):
        for name in ("rows_sent", "epoch_bytes_sent"):
            figures[f"worker {rank} {name}"] = planned[name], real[name]
        peaks = planned["predicted_peak_bytes"], real["peak_bytes"]
        figures[f"worker {rank} peak MiB"] = tuple(peak / 2**20 for peak in peaks)
        times = planned["predicted_epoch_seconds"], real["cpu_seconds"]
        figures[f"worker {rank} CPU ms"] = tuple(1e3 * value for value in times)
    return figures | {"epoch ms": (1e3 * plan["predicted_epoch_seconds"], 1e3 * seconds)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    defaults = {"model": "sage", "layers": 3, "hidden": 128, "precision": "full"}
    defaults |= {"workers": 2, "threads": 1}
    for name, default in (defaults | {"rounds": 3, "epochs": 8}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=str(default))
    parser.add_argument("--eval-every", type=int, help="by default only after the last epoch")
    args = parser.parse_args()
    if args.workers < 2 or args.rounds < 1 or args.epochs <= WARM_UP:
        parser.error(f"it takes at least 2 workers, 1 round and {WARM_UP + 1} epochs")
    options = {name: getattr(args, name) for name in defaults}
    schedule = (args.epochs, args.eval_every or args.epochs)
    rounds = [
        compare(predict(args.store, options), *measure(args.store, options, *schedule))
        for _ in range(args.rounds)
    ]
    print(f"\n{'median of rounds':<28}{'predicted':>14}{'measured':>14}  ratio in each round")
    for name in rounds[0]:
        pairs = [figures[name] for figures in rounds]
        predicted, measured = map(median, zip(*pairs, strict=True))
        ratios = " ".join(f"{a / b:.3f}" if b else "-" for a, b in pairs)
        print(f"{name:<28}{predicted:>14,.0f}{measured:>14,.0f}  {ratios}")


if __name__ == "__main__":
    main()
