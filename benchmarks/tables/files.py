"""Train, save and resume a table in files: `python -m benchmarks.tables.files FOLDER`."""

import argparse
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import halograph as hg
from benchmarks.tables.step import WIDTH, stepper


def timed(what: str, function: Callable):
    start = time.perf_counter()
    result = function()
    print(f"{what}: {time.perf_counter() - start:.1f} s", flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tables.files", description=__doc__)
    parser.add_argument("folder", help="on a disk with room for the table twice")
    parser.add_argument("--rows", type=int, default=7_900_000)
    args = parser.parse_args()
    print(f"With Adam's state, the table has {3 * 4 * WIDTH * args.rows / 1e9:.1f} GB.")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        path, probe = Path(folder, "checkpoint"), torch.arange(0, args.rows, 101)

        def new() -> dict:
            table = hg.ShardedEmbedding(args.rows, WIDTH, storage=folder)
            return {"table": table, "optimizer": hg.optim.SparseAdam(table)}

        def train(objects: dict, steps: int) -> torch.Tensor:
            torch.manual_seed(0)
            step = stepper(*objects.values())
            print("Steps:", ", ".join(f"{step():.1f} s" for _ in range(steps)), flush=True)
            return objects["table"](probe).detach()

        objects = timed("Making it", new)
        train(objects, 3)
        timed("Saving", lambda: hg.save(path, **objects))
        unbroken = train(objects, 1)
        objects.clear()
        objects |= new()
        timed("Loading", lambda: hg.load(path, **objects))
        print("Resumed equals unbroken:", torch.equal(train(objects, 1), unbroken))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"Peak resident memory, mapped files included: {peak * 1024 / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
