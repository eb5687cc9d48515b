"""A look-up, a backward pass and a step of Adam: `python -m benchmarks.tables.step`."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

import halograph as hg

WIDTH, IDS = 128, 65_536


def stepper(table: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[], float]:
    """A function that takes a step on new distinct rows, and returns its seconds."""
    generator, grad = torch.Generator().manual_seed(0), torch.randn(IDS, WIDTH)

    def step() -> float:
        stride = table.num_embeddings // IDS
        ids = torch.randperm(IDS, generator=generator) * stride
        ids += torch.randint(stride, (IDS,), generator=generator)
        start = time.perf_counter()
        optimizer.zero_grad()
        table(ids).backward(grad)
        optimizer.step()
        return time.perf_counter() - start

    return step


def ours(rows: int) -> Callable[[], float]:
    table = hg.ShardedEmbedding(rows, WIDTH)
    return stepper(table, hg.optim.SparseAdam(table))


def torchs(rows: int) -> Callable[[], float]:
    table = torch.nn.Embedding(rows, WIDTH, sparse=True)
    return stepper(table, torch.optim.SparseAdam(table.parameters()))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tables.step", description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument(
        "--tenfold", action="store_true", help="against ten times the rows, not torch"
    )
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    other = f"halograph, {10 * args.rows:,} rows" if args.tenfold else "torch"
    steps = {
        f"halograph, {args.rows:,} rows": ours(args.rows),
        other: ours(10 * args.rows) if args.tenfold else torchs(args.rows),
    }
    rounds = [[step() for step in steps.values()] for _ in range(3 + args.rounds)][3:]
    medians = [statistics.median(seconds) for seconds in zip(*rounds, strict=True)]
    for name, median in zip(steps, medians, strict=True):
        print(f"{name}: {1000 * median:.1f} ms, {median / medians[0]:.2f} of the first")


if __name__ == "__main__":
    main()
