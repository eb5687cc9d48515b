"""Real `halograph` commands on a small graph, and ways to watch them."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pyarrow.parquet as pq

import halograph as hg

COMMAND = [sys.executable, "-m", "halograph"]
RUNS = {
    "full": ["train", "--embed-dim", "4", "--hidden", "8", "--norm", "batch"],
    "sampled": ["train", "--num-neighbors", "3,3", "--batch-size", "16", "--hidden", "8"],
    "links": ["train", "--task", "link", "--hidden", "8"],
    "triples": ["embed", "--dim", "8", "--batch-size", "128", "--negatives", "9"],
    "walks": ["embed", "--model", "deepwalk", "--dim", "8", "--batch-size", "32"],
}


def build_graph(path):
    rng = np.random.default_rng(0)
    x, kinds = rng.normal(size=(90, 5)), rng.integers(3, size=500)
    return hg.build(
        path, rng.integers(90, size=(2, 500)), x=x, y=x[:, :3].argmax(1), edge_type=kinds
    )


def result_of(run):
    """All that must not depend on failures or on the workers."""
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    name, column = (
        ("predictions", "probabilities")
        if (run / "predictions.parquet").exists()
        else ("embeddings", "embedding")
    )
    return {
        "epochs": [line["epoch"] for line in lines],
        "losses": [line["loss"] for line in lines],
        "best": json.loads((run / "summary.json").read_text())["best_epoch"],
        "rows": pq.read_table(run / f"{name}.parquet")[column].to_pylist(),
    }


def assert_same_result(run, unbroken, tolerance=1e-4):
    found, expected = result_of(run), result_of(unbroken)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], 0, tolerance, err_msg=name)


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return value


def epochs_of(run):
    with suppress(OSError):
        return (run / "metrics.jsonl").read_bytes().count(b"\n")
    return 0


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def started(*command, log=None, **options):
    """A process that ends with the block, as do its children. It writes to the file `log`."""
    with open(log or "/dev/null", "w") as output:  # noqa: PTH123
        process = psutil.Popen(
            [*map(str, command)], stdout=output, stderr=subprocess.STDOUT, **options
        )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        process.communicate()
