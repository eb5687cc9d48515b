"""What workers that train on one store hold between them: `python -m benchmarks.sharing STORE`."""

import argparse
import re
from collections import Counter
from pathlib import Path

import torch

import halograph as hg
from benchmarks.contenders.halograph_batches import OPTIONS
from halograph.cluster import group
from halograph.runs.settings import Settings
from halograph.sampling.loaders import InPlaceLoader
from halograph.tasks.node import sampled_epoch
from halograph.tasks.objectives import Classes
from halograph.tasks.recipe import make_model, model_arguments


def proportional_bytes(store: Path) -> Counter:
    """Collective: all workers' proportional set size, in the store's files and elsewhere."""
    group.barrier()
    sizes = Counter()
    for name, size in re.findall(
        r"(?ms)^\S+-\S+ (.*?)$.*?^Pss: +(\d+)", Path("/proc/self/smaps").read_text()
    ):
        sizes["store" if str(store) in name else "other"] += 1024 * int(size)
    return sum(map(Counter, group.all_gather_json(sizes)), Counter())


def measure(graph: hg.Graph, batches: int) -> tuple[Counter, Counter]:
    settings = Settings(model="sage", layers=3, hidden=128)
    arguments = model_arguments(settings, graph.num_features, graph.num_classes)
    model = make_model(arguments, settings, torch.float32)
    before = proportional_bytes(graph.path)
    seeds = torch.randperm(graph.num_nodes)[: batches * OPTIONS["batch_size"]]
    loader = InPlaceLoader(graph, input_nodes=seeds, **OPTIONS)
    sampled_epoch(model, loader, Classes(None), settings)()
    return before, proportional_bytes(graph.path)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sharing", description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--batches", type=int, default=50)
    args = parser.parse_args()
    graph = hg.open(args.store)
    before, after = hg.launch(measure, graph, args.batches, workers=args.workers, device="cpu")
    print("| Held by all workers | MB | Copies of the store |\n|---|---|---|")
    for name, size in (
        ("The store's files", after["store"]),
        ("Batches, activations and compiled kernels", after["other"] - before["other"]),
        ("Python and its libraries, before any batch", before["other"]),
    ):
        print(f"| {name} | {size / 1e6:,.0f} | {size / graph._store.num_bytes:.2f} |")


if __name__ == "__main__":
    main()
