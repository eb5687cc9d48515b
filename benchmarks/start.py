"""From command to exit: `python -m benchmarks.start DATA`, where DATA has a folder `cora`."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# What `halograph train` does by default: each epoch a step and a validation.
PLAIN = """
import sys
import numpy as np, pyarrow.parquet as pq, torch, torch.nn.functional as F
from torch_geometric.nn import GCN

nodes = pq.read_table(f"{sys.argv[1]}/nodes.parquet")
x = torch.tensor(nodes["features"].combine_chunks().flatten().to_numpy()).view(len(nodes), -1)
y, split = torch.tensor(nodes["label"].to_numpy()), nodes["split"].to_numpy()
train, valid = (torch.tensor(split == name) for name in ("train", "valid"))
edges = torch.tensor(np.loadtxt(f"{sys.argv[1]}/edges.csv", int, delimiter=",", skiprows=1).T)
model = GCN(x.size(1), 64, 2, 7, dropout=0.5, cached=True)
optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
for _ in range(200):
    optimizer.zero_grad()
    F.cross_entropy(model.train()(x, edges)[train], y[train]).backward()
    optimizer.step()
    with torch.no_grad():
        accuracy = (model.eval()(x, edges)[valid].argmax(1) == y[valid]).float().mean().item()
assert accuracy > 0.7
"""


def seconds(command: list[object]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, command)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.start", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as run:
        options = ["--label", "label", "--patience", 0, "--out", run, "--overwrite"]
        commands = {
            "halograph --help": ["-m", "halograph", "--help"],
            "halograph train, from files": [
                "-m",
                "halograph",
                "train",
                args.data / "cora",
                *options,
            ],
            "plain PyG": ["-c", PLAIN, args.data / "cora"],
        }
        rounds = [[*map(seconds, commands.values())] for _ in range(1 + args.rounds)][1:]
    for name, each in zip(commands, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(each):.2f} s")


if __name__ == "__main__":
    main()
