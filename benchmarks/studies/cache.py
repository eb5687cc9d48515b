"""How many of a batch's feature rows a card's cache serves, counted without a card.

The host draws the batches, which are the same as a card's.
"""

from collections.abc import Iterator

import numpy as np
import torch

import halograph as hg
from halograph.homes.tiers import hottest
from halograph.sampling.hotness import Hotness


def hit_rates(
    inputs: dict, *_: object, share: float, num_neighbors: list[int], batch_size: int, batches: int
) -> Iterator[dict]:
    """Over the first `batches` of the second epoch, none of which chose the cached rows."""
    graph = hg.open(inputs["store"])
    store, options = graph._store, {"num_neighbors": num_neighbors, "batch_size": batch_size}
    loader = hg.NeighborLoader(graph, input_nodes="train", shuffle=True, **options)
    heat = Hotness(loader._source, store.indptr, loader._ahead).of_nodes()

    loader.epoch, reads, batches = 1, np.zeros(store.num_nodes), min(batches, len(loader))
    for _, batch in zip(range(batches), loader, strict=False):
        reads[store.position[batch.n_id]] += 1
    count, row_bytes = int(share * store.num_nodes), store.nodes("x")[0].nbytes
    choices = {
        "None": np.empty(0, np.int64),
        "At random": np.random.default_rng(0).permutation(store.num_nodes)[:count],
        "By degree": hottest(torch.from_numpy(np.diff(store.indptr)), count),
        "Halograph's": hottest(torch.from_numpy(heat), count),
        "The best, in hindsight": hottest(torch.from_numpy(reads), count),
    }
    for name, hot in choices.items():
        hits = reads[hot].sum()
        yield {
            "Cached rows": name,
            "Hit rate": f"{hits / reads.sum():.1%}",
            "MB from the host, a batch": f"{(reads.sum() - hits) * row_bytes / batches / 1e6:.2f}",
        }
