"""The forecast of a run: counted traffic, and predicted memory and time."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from halograph.base.errors import HalographError
from halograph.cluster import cores
from halograph.cluster.launch import launch
from halograph.importing.options import ImportOptions
from halograph.partition.costs import Costs
from halograph.partition.fitting import calibrated
from halograph.partition.placement import Placer
from halograph.partition.plan import Pattern
from halograph.partition.probes import Probe, probes_up_to
from halograph.partition.traffic import count_traffic
from halograph.partition.work import NODE
from halograph.runs.settings import Settings
from halograph.sampling.sampler import Sampler
from halograph.sharded import calibration
from halograph.sharded.typed_probes import with_sets
from halograph.splits.nodes import labelled_nodes, split_of
from halograph.store.format import Store
from halograph.store.graph import Graph
from halograph.tasks import asking
from halograph.tasks.forecast import predictions
from halograph.tasks.forecast.measuring import measure_probes
from halograph.tasks.forecast.predictions import Workload
from halograph.tasks.recipe import arguments_for

# A probe is a worker's share of the graph, or just enough of that to overflow the caches.
_PROBE_NUMBERS = 2**24  # In its features and in all its layers' results.
_PROBE_EDGES = 2**20
_LEAST_NODES, _LEAST_EDGES = 256, 2048  # With fewer, the kinds of work would not show apart.
_SHOWN = ("task", "model", "layers", "hidden", "precision", "both_ways", "seed", "workers")


def forecast(graph: Graph, settings: Settings, link: float) -> dict[str, Any]:
    """What `halograph train` would take on CPU workers joined by `link` bits a second."""
    source, workers = Sampler(graph._store), settings.workers or 1
    metadata, settings = source.metadata, settings.for_graph(source.metadata)
    on = _asked_set(source, settings)
    nodes, is_on_nodes = metadata.sets.nodes[on], settings.spec.scores == "nodes"
    outputs = nodes.labels.width if nodes.labels and is_on_nodes else settings.hidden
    arguments = arguments_for(settings, metadata, outputs, on=on)
    store = source.of_messages(bool(settings.both_ways)).store
    store.check_positions("source", store.source)
    edges, split = Pattern(store.indptr, store.source), np.zeros(store.num_nodes, np.int8)
    if is_on_nodes:  # Any node may end a link.
        codes = split_of(store, settings.split_seed or 0, on)
        is_asked, split[:] = store.is_of_set(on, np.arange(store.num_nodes)), -1
        split[is_asked] = np.where(labelled_nodes(store, on), codes, -1)

    pair, threads = min(workers, 2), settings.threads or cores.share(workers)
    measured_threads = min(threads, max(1, cores.usable_cores() // pair))
    numbers = sum(each.count * each.num_features for each in metadata.sets.nodes)
    inputs = numbers // metadata.num_nodes + (settings.embed_dim or 0)
    probes = _probes(store, workers, inputs + settings.hidden * (settings.layers - 1) + outputs)
    splits = [np.random.default_rng(0).choice(split, 2 * probe.nodes) for probe in probes]
    measure = partial(measure_probes, graph, settings, arguments, on, probes, splits)
    seen = launch(measure, workers=pair, threads=measured_threads, device="cpu")
    halves = np.array([0, pair - 1], np.int16)
    probed = [
        _workload(probe.graph, halves.repeat(probe.nodes), probe.counts(pair), s)
        for probe, s in zip(probes, splits, strict=True)
    ]

    # The probes' two workers say nothing of the speed of the others.
    guess, counts = Costs.guess(store.block_ptr, workers), np.stack([p.counts for p in probed])
    costs = replace(calibrated(guess, counts, seen.seconds), slowness=guess.slowness)
    placer = Placer(edges)
    load = placer.place(guess) if workers > 1 else guess.load(edges, np.zeros(len(split), np.int16))
    if calibration.is_worthwhile(store.num_edges, workers):
        load = placer.place(costs, placer.load(load.owner, costs))
    workload = _workload(edges, load.owner, load.counts, split)

    sent, looked_up = predictions.bytes_sent(workload, probed, seen)
    unit = predictions.in_seconds(costs.unit, counts, seen, threads / measured_threads)
    per_machine = max(1, cores.usable_cores() // threads)
    seconds = predictions.epoch_seconds(workload, unit, seen, sent + looked_up, link, per_machine)
    counted = {
        "nodes": workload.counts[:, NODE].astype(np.int64),
        "edges": workload.whole.edges,
        "rows_sent": workload.whole.rows_sent,
        "rows_received": workload.whole.rows_received,
        "halo_rows": workload.whole.halo_rows,
        "epoch_bytes_sent": sent,
    }
    predicted = {
        "predicted_peak_bytes": predictions.peak_bytes(workload, probed, seen),
        "predicted_epoch_seconds": seconds,
    }
    return {
        "store": str(graph.path),
        **{name: getattr(settings, name) for name in _SHOWN},
        "on": None if metadata.sets.is_plain else nodes.name,
        "threads": threads,
        "measured_threads": measured_threads,
        "link_bits_per_second": link,
        "gradient_bytes": seen.gradient_bytes,
        **{name: column.sum().item() for name, column in counted.items()},
        **{name: column.max().item() for name, column in predicted.items()},
        "per_worker": [
            {name: column[rank].item() for name, column in (counted | predicted).items()}
            for rank in range(workers)
        ],
    }


def _asked_set(source: Sampler, settings: Settings) -> int:
    questions = asking.ask(source, settings, ImportOptions())
    if questions is not None and questions.is_timed:
        raise HalographError(
            "`halograph plan` predicts training on the whole graph, but these labels have times, "
            "and so train on batches. To see what that takes, train with --epochs 1."
        )
    return 0 if questions is None else questions.node_set


def _probes(store: Store, workers: int, width: int) -> list[Probe]:
    """For a model that has `width` numbers for each node."""
    nodes = max(_LEAST_NODES, min(store.num_nodes // workers, _PROBE_NUMBERS // width))
    edges = max(_LEAST_EDGES, min(store.num_edges // workers, _PROBE_EDGES))
    probes = probes_up_to(Pattern(store.indptr, store.source), store.block_ptr, nodes, edges)
    return [with_sets(probe, store.sets) for probe in probes]


def _workload(graph: Pattern, owner: np.ndarray, counts: np.ndarray, split: np.ndarray) -> Workload:
    whole, train = (
        count_traffic(graph, owner, len(counts), targets, cores.usable_cores())
        for targets in (np.ones(len(split), bool), split == 0)
    )
    return Workload(counts, whole, train)
