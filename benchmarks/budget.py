"""Train without a memory budget, then with a share of that peak: `python -m benchmarks.budget`."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple


class Run(NamedTuple):
    peak: int  # The system's high-water mark of the resident set, mapped files included.
    losses: list[float]
    seconds: list[float]


def train(store: str, options: list[str]) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run")
        command = [sys.executable, "-m", "halograph", "train", store, "--out", out, *options]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("Training failed.")
        epochs = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return Run(1024 * usage.ru_maxrss, *([e[key] for e in epochs] for key in ("loss", "seconds")))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.budget", description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--share", type=float, default=1 / 3, help="default: a third")
    parser.add_argument("--rounds", type=int, default=1, help="runs of each, in turn")
    args, rest = parser.parse_known_args()
    options = ["--model=sage", "--layers=3", "--hidden=128", "--epochs=4", "--eval-every=4", *rest]
    free, bound = [], []
    for _ in range(args.rounds):
        free.append(train(args.store, options))
        budget = int(free[0].peak * args.share)
        bound.append(train(args.store, [*options, f"--memory={budget}"]))

    print(f"Budget: {budget / 1e6:,.0f} MB\n\n| Run | Peak | Epoch | Losses |\n|---|---|---|---|")
    medians = []
    for name, runs in (("No budget", free), ("Budget", bound)):
        # The first epoch includes preparation.
        medians.append(statistics.median(s for run in runs for s in run.seconds[1:]))
        peak = max(run.peak for run in runs)
        print(f"| {name} | {peak / 1e6:,.0f} MB | {medians[-1]:.1f} s | {runs[0].losses} |")
    print(f"\nAn epoch takes {medians[1] / medians[0]:.2f} times as long.")


if __name__ == "__main__":
    main()
