"""The forecast of a run: counted traffic, and predicted memory and time."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from halograph.cluster import cores
from halograph.cluster.launch import launch
from halograph.kernels.host_memory import process_bytes
from halograph.partition.costs import Costs
from halograph.partition.placement import Placer
from halograph.partition.plan import Pattern
from halograph.partition.traffic import count_traffic
from halograph.store.both_ways import BothWays, direction_of, is_default, written
from halograph.store.graph import Graph
from halograph.store.split import labelled_nodes, split_of
from halograph.tasks.forecast import memory, probes
from halograph.tasks.forecast.seconds import epoch_seconds
from halograph.tasks.forecast.workload import Shares, Workload
from halograph.tasks.settings import Settings
from halograph.tasks.train import check_trainable


def forecast(graph: Graph, settings: Settings, link: float) -> dict[str, Any]:
    """What `halograph train` would take on CPU workers joined by `link` bits a second."""
    check_trainable(graph.num_classes > 0, settings)
    threads = settings.threads or cores.share(settings.workers or 1)
    result: dict[str, Any] = launch(
        lambda: _forecast(graph, settings, link, threads),
        workers=1,
        device="cpu",
        seed=settings.seed,
        threads=min(threads, cores.usable_cores()),
    )
    return result


def _forecast(graph: Graph, settings: Settings, link: float, threads: int) -> dict[str, Any]:
    store, workers = graph._store, settings.workers or 1
    store.check_structure()
    if settings.both_ways is None:
        settings = replace(settings, both_ways=is_default(direction_of(store), settings.task))
    if settings.both_ways:
        with written(store) as folder:
            store = BothWays(store, folder)
    weighted = store.edges("edge_weight") is not None
    workload = Workload.of(graph, settings, weighted)
    train_mask = np.ones(store.num_nodes, bool)  # Any node may end a link.
    if settings.task == "node":
        train_mask = labelled_nodes(store) & (split_of(store, settings.split_seed or 0) == 0)
    with probes.beside_other_workers(workers):
        node = probes.node_costs(graph, workload, store.num_nodes // workers, train_mask.mean())
    store.drop_pages()
    process = process_bytes() or memory.USUAL_PROCESS  # Before the edges are read.

    store.check_positions("source", store.source)
    edges, owner = Pattern(store.indptr, store.source), np.zeros(store.num_nodes, np.int16)
    if workers > 1:
        owner = Placer(edges).place(Costs.guess(store.block_ptr, workers)).owner
    whole, train = (
        count_traffic(edges, owner, workers, targets, cores.usable_cores())
        for targets in (np.ones_like(train_mask), train_mask)
    )
    shares = Shares(np.bincount(owner, minlength=workers), whole, train)
    with probes.beside_other_workers(workers):
        edge = probes.edge_costs(edges, owner == whole.edges.argmax(), workload)
    seconds = epoch_seconds(workload, shares, node, edge, link, threads / torch.get_num_threads())
    peak = memory.peak_bytes(workload, shares, node, process)

    counted = {
        "nodes": shares.nodes,
        "edges": whole.edges,
        "rows_sent": whole.rows_sent,
        "rows_received": whole.rows_received,
        "halo_rows": whole.halo_rows,
        "epoch_bytes_sent": workload.bytes_sent(shares),
    }
    predicted = {"predicted_peak_bytes": peak, "predicted_epoch_seconds": seconds}
    return {
        "store": str(graph.path),
        "task": settings.task,
        **{name: getattr(settings, name) for name in ("model", "layers", "hidden", "precision")},
        "both_ways": settings.both_ways,
        "seed": settings.seed,
        "workers": workers,
        "threads": threads,
        "measured_threads": torch.get_num_threads(),
        "link_bits_per_second": link,
        "gradient_bytes": workload.weight_bytes,
        **{name: column.sum().item() for name, column in counted.items()},
        **{name: column.max().item() for name, column in predicted.items()},
        "per_worker": [
            {name: column[rank].item() for name, column in (counted | predicted).items()}
            for rank in range(workers)
        ],
    }
