"""What workers that train on one store hold between them."""

import re
from collections import Counter
from collections.abc import Iterator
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


def held(inputs: dict, *_: object, workers: int, batches: int) -> Iterator[dict]:
    graph = hg.open(inputs["store"])
    before, after = hg.launch(measure, graph, batches, workers=workers, device="cpu")
    for name, size in (
        ("The store's files", after["store"]),
        ("Batches, activations and compiled kernels", after["other"] - before["other"]),
        ("Python and its libraries, before any batch", before["other"]),
    ):
        copies = f"{size / graph._store.num_bytes:.2f}"
        yield {
            "Held by all workers": name,
            "MB": f"{size / 1e6:,.0f}",
            "Copies of the store": copies,
        }
