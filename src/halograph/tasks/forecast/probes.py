"""Measuring this machine, with the real training step and the real product on small inputs."""

import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from halograph.cluster import cores, group
from halograph.embedding.table import ShardedEmbedding
from halograph.kernels import buffers
from halograph.kernels.csr import Csr, sum_dtype
from halograph.kernels.product import Terms, product
from halograph.partition.plan import Pattern
from halograph.partition.selection import Selection
from halograph.sharded.shard import Shard
from halograph.store.build import build
from halograph.store.format import Labels
from halograph.store.graph import Graph
from halograph.tasks.forecast.workload import Workload
from halograph.tasks.node import training_step
from halograph.tasks.objectives import choose_objective
from halograph.tasks.recipe import make_model, model_arguments

_FEW_NODES = 16
_PROBE_NUMBERS = 2**25  # In all of a probe's activations: enough to overflow the caches.
_SAMPLE_EDGES = 2**21
_SAMPLE_RUNS = 16
_SOURCE_NUMBERS = 2**26  # In the matrix that sampled edges read from.
_REPEATS = 5
_LOAD_ROWS = 2**16


class NodeCosts(NamedTuple):
    step_seconds: float  # Whatever the graph's size.
    seconds: float
    pooled_bytes: float  # Activations and their gradients.
    pair_seconds: float  # For scoring a worker's pairs.


class EdgeCosts(NamedTuple):
    """Seconds per edge, in one product."""

    local: float
    cut: float


@contextmanager
def beside_other_workers(workers: int) -> Iterator[None]:
    """Load the cores that other one-thread workers would take: cores slow each other down."""
    others = min(workers, cores.usable_cores()) - 1 if torch.get_num_threads() == 1 else 0
    done = threading.Event()

    def work() -> None:
        torch.set_num_threads(1)
        x, weight = torch.ones(_LOAD_ROWS, 128), torch.ones(128, 128)
        out = torch.empty_like(x)
        while not done.is_set():
            torch.mm(x, weight, out=out)

    with ThreadPoolExecutor(max(others, 1)) as pool:
        for _ in range(others):
            pool.submit(work)
        try:
            yield
        finally:
            done.set()


def node_costs(graph: Graph, workload: Workload, nodes: int, train_share: float) -> NodeCosts:
    """From steps on graphs without edges, of up to `nodes` nodes."""
    nodes = max(2 * _FEW_NODES, min(nodes, _PROBE_NUMBERS // sum(workload.widths)))
    fixed, _ = _run_steps(graph, workload, _FEW_NODES, train_share)
    seconds, pooled = _run_steps(graph, workload, nodes, train_share)
    each = max(seconds - fixed, 0) / (nodes - _FEW_NODES)
    return NodeCosts(fixed, each, pooled / nodes, _pair_seconds(workload, nodes))


def edge_costs(graph: Pattern, mine: np.ndarray, workload: Workload) -> dict[int, EdgeCosts]:
    """For each summed width, from some of the edges into the nodes `mine`, a mask [nodes]."""
    own = np.flatnonzero(mine)
    share = _SAMPLE_EDGES / max(np.diff(graph.indptr)[own].sum(), 1)
    # Runs of rows, since neighbouring rows find each other's sources in the cache.
    runs = [run[: int(len(run) * share) + 1] for run in np.array_split(own, _SAMPLE_RUNS)]
    sample = Selection(graph.indptr, np.concatenate(runs))
    sources = sample.entries(graph.columns)
    columns = np.where(mine[sources], (np.cumsum(mine) - 1)[sources], sources)

    def seconds(chosen: np.ndarray, x: torch.Tensor) -> float:
        indptr = np.concatenate([[0], np.cumsum(chosen)])[sample.indptr]
        csr = Csr(indptr, columns[chosen] % len(x), len(x), x.device)
        ones = partial(torch.ones, dtype=sum_dtype(x.dtype))
        terms = Terms(
            ones(len(csr.columns)) if workload.weighted else None,
            column_scale=ones(len(x)) if workload.settings.model == "gcn" else None,
        )
        return _typical_seconds(lambda: product(csr, x, terms))

    costs = {}
    for width in set(workload.summed_widths):
        shape = (max(1, min(len(own), _SOURCE_NUMBERS // width)), width)
        x = buffers.empty(shape, workload.activation_dtype, group.device()).fill_(1)
        rows_alone = seconds(np.zeros(len(sources), bool), x)  # `node_costs` has this part.
        local, cut = mine[sources], ~mine[sources]
        costs[width] = EdgeCosts(
            max(seconds(local, x) - rows_alone, 0) / max(local.sum(), 1),
            max(seconds(cut, x) - rows_alone, 0) / max(cut.sum(), 1),
        )
    buffers.release()
    return costs


def _run_steps(
    graph: Graph, workload: Workload, nodes: int, train_share: float
) -> tuple[float, int]:
    """The seconds of a step, and the bytes of the buffers that it goes through."""
    settings, rng = workload.settings, np.random.default_rng(0)
    y, labels = graph._store.nodes("y"), graph._store.labels
    if settings.task == "link":  # Any loss that reads all of each node's embedding will do.
        y, labels = (
            np.zeros((0, workload.outputs), np.float32),
            Labels("regression", workload.outputs),
        )
    assert y is not None
    assert labels is not None
    with tempfile.TemporaryDirectory() as folder:
        shard = Shard(build(Path(folder, "store"), np.zeros((2, 0), np.int64), num_nodes=nodes))
        x = buffers.empty((nodes, workload.features), workload.dtype, group.device())
        if not workload.learns_inputs:
            shard.x = x.uniform_()
        shard.y = torch.from_numpy(np.zeros((nodes, *y.shape[1:]), y.dtype))
        shard.train_mask = torch.from_numpy(rng.permutation(nodes) <= train_share * nodes)
        arguments = model_arguments(settings, workload.features, workload.outputs)
        model = make_model(arguments, settings, x.dtype)
        if workload.learns_inputs:
            model._vectors = ShardedEmbedding(nodes, workload.features, dtype=x.dtype)
        objective = choose_objective(labels, None, shard.y)
        step = training_step(model, shard, objective, settings)
        buffers.release()
        seconds = _typical_seconds(step)
        pooled = buffers.idle_bytes()
    del shard, model, step, x
    buffers.release()
    return seconds, pooled


def _pair_seconds(workload: Workload, nodes: int) -> float:
    pairs = workload.pairs / (workload.settings.workers or 1)
    if not (probed := min(int(pairs), _LOAD_ROWS)):
        return 0.0
    z = torch.ones(nodes, workload.outputs, dtype=workload.dtype, requires_grad=True)
    source, target = torch.randint(nodes, (2, probed))
    dots = lambda: (z.index_select(0, source) * z.index_select(0, target)).sum()  # noqa: E731
    return _typical_seconds(lambda: dots().backward()) * pairs / probed


def _typical_seconds(function: Callable[[], object]) -> float:
    # CPU time leaves out other processes, but only one thread's is also the time that passes.
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    function()  # Compiles kernels, and fills the pool.
    seconds = []
    for _ in range(_REPEATS):
        start = clock()
        function()
        seconds.append(clock() - start)
    return float(np.median(seconds))
