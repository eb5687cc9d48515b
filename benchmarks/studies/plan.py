"""`halograph plan` against real runs, in turns."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from unittest import mock

import halograph as hg
from benchmarks.contenders.job import own_peak_bytes
from benchmarks.rows import Rules
from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.runs.settings import Settings
from halograph.sharded.shard import LocalShard
from halograph.tasks.jobs import Training
from halograph.tasks.runner import run_task
from halograph.tasks.trainer import Trainer

EPOCHS = 8
WARM_UP = 2  # Epochs that make plans and fill the pool.
FIGURES = {
    "Rows sent": "rows_sent",
    "Bytes sent": "epoch_bytes_sent",
    "Peak memory": "predicted_peak_bytes",
    "CPU time": "predicted_epoch_seconds",
}


def train(path, settings, folder):
    """Each worker's figures, under the plan's names, in `halograph train` without later moves."""
    step, cpu, found = Trainer.__call__, [], {}

    def counted(*args):
        sent, started = current_worker().group.bytes_sent.total(), time.process_time()
        loss = step(*args)
        cpu.append(time.process_time() - started)
        found["epoch_bytes_sent"] = current_worker().group.bytes_sent.total() - sent
        return loss

    with (
        mock.patch.object(Trainer, "__call__", counted),
        mock.patch.object(LocalShard, "rebalance", autospec=True, return_value=False) as rebalance,
    ):
        run_task(Training(hg.open(path), settings, folder))
    found["predicted_peak_bytes"] = own_peak_bytes()
    found["predicted_epoch_seconds"] = median(cpu[WARM_UP:])
    # Only now, since attention would not hold these routes.
    shard = rebalance.call_args.args[0]
    found["rows_sent"] = sum(shard.adjacency.plan.stages.exchange.send_counts)
    return group.all_gather_json(found)


def predicted_over_measured(inputs: dict, _: Rules, rounds: int, **options) -> Iterator[dict]:
    options |= {"layers": 3, "hidden": 128, "threads": 1}
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "halograph", "plan", inputs["store"], "--json", *flags]
    settings = Settings(**options, epochs=EPOCHS, eval_every=EPOCHS)
    resources = {"workers": settings.workers, "threads": 1, "device": "cpu"}
    for _ in range(rounds):
        plan = json.loads(subprocess.check_output(command))
        with tempfile.TemporaryDirectory() as folder:
            workers = hg.launch(train, inputs["store"], settings, Path(folder), **resources)
            lines = Path(folder, "metrics.jsonl").read_text().splitlines()
        seconds = median(json.loads(line)["seconds"] for line in lines[WARM_UP:])
        for rank, (planned, real) in enumerate(zip(plan["per_worker"], workers, strict=True)):
            ratios = {name: planned[key] / real[key] for name, key in FIGURES.items()}
            ratios["Wall time"] = plan["predicted_epoch_seconds"] / seconds
            yield {"Worker": rank} | {name: f"{ratio:.3f}" for name, ratio in ratios.items()}
