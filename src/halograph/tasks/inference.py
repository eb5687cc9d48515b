"""Running a built-in model on every node: at the end of its training, or from its run folder."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.importing.tables.times import times_to_arrow
from halograph.models.node_model import NodeModel
from halograph.models.vectors import add_vectors, vector_ids
from halograph.nn.parallelize import parallelize
from halograph.runs import run_folder
from halograph.runs.export import Provenance, writer_for
from halograph.runs.settings import Settings
from halograph.runs.snapshot import Snapshot
from halograph.sampling.sources import open_source
from halograph.sharded.parquet import as_they_are, write_rows
from halograph.sharded.rows import Rows
from halograph.tasks import recipe, splits
from halograph.tasks.jobs import Asked, Prediction
from halograph.tasks.loop import require_finite
from halograph.tasks.modes import Mode, Sampled, compute_dtype, whole_graph
from halograph.tasks.per_seed import PerSeed
from halograph.tasks.questions import Seeds
from halograph.tasks.splits import bytes_of_first_worker


@torch.no_grad()
def finite_outputs(mode: Mode, model: NodeModel, what: str) -> Tensor:
    """Collective: [own nodes, outputs]"""
    out = mode.outputs(model)
    require_finite(group.all_reduce(out.sum(dtype=torch.float64)).item(), what)
    return out


class Inference:
    """A finished run's `out` [own nodes, width] on a job's graph, or its last `hidden` rows.

    With times, its nodes are the rows that are asked about. Collective, as are its methods.
    """

    def __init__(self, job: Prediction, *, hidden: bool = False) -> None:
        graph, settings, summary = job.graph, job.settings, job.run.summary
        assert graph is not None
        assert isinstance(settings, Settings)
        self._job, self._store, self._settings = job, graph._store, settings
        source = open_source(graph, None, settings.sampler_timeout)
        self.ids = self._store.ids(summary.node_set)
        self._set = self._store.sets.nodes[summary.node_set]
        self._asked = asked = asked_by_first_worker(job)
        # The embeddings of a run from before splits were stored have always come from all edges.
        self._all_edges = job.all_edges or not (job.links or summary.split)
        split = splits.RunSplit() if self._all_edges else splits.for_prediction(job.run, source)
        if asked is not None and asked.times is not None:
            seeds = Seeds(self._set.first + asked.nodes, asked.times, summary.asks_events)
            self.mode: Mode = PerSeed(source, settings, seeds)
        elif settings.fanouts:
            self.mode = Sampled(graph, source, settings, split)
        else:
            self.mode = whole_graph(source, settings, split, None)
        model = self._load_model(job.run, compute_dtype(source), hidden)
        with recipe.dense_precision(settings.precision):
            self.out = finite_outputs(self.mode, model, "output")

    def write(self, columns: Callable[[Tensor], dict[str, pa.Array]] | None = None) -> int:
        """`columns(out)`, or else `out` as embeddings. Returns the number of rows."""
        job, asked, kind = self._job, self._asked, self._store.sets.time_kind

        def encode(out: Tensor, time: Tensor | None = None) -> dict[str, pa.Array]:
            found = as_they_are(embedding=out) if columns is None else columns(out)
            if time is None or kind is None:
                return found
            return {"time": times_to_arrow(time.numpy(), kind), **found}

        rows, given = self.mode.nodes, {"out": self.out}
        if asked is not None and asked.times is not None:
            given["time"] = torch.from_numpy(asked.times)[rows.index.cpu()]
        elif asked is not None or not self._store.sets.is_plain:
            nodes = np.arange(self._set.count) if asked is None else asked.nodes
            rows, given["out"] = _held(rows, self.out, self._set.first + nodes)
        ids = self.ids if asked is None else self.ids.take(asked.nodes)
        mark = Provenance.of_run(job.run, omits_edges=self._omits_edges())
        write_rows(job.out, rows, ids, given, encode, writer_for(job.out, mark.writer))
        return len(ids)

    def _omits_edges(self) -> bool:
        """Whether edges carry messages that the run's split has not as trained on."""
        summary = self._job.run.summary
        lists_edges = splits.records_edges(self._settings)
        is_own = self._store.fingerprint == summary.graph["fingerprint"]
        return (self._all_edges and summary.holds_out_edges) or not (lists_edges and is_own)

    def _load_model(self, run: Snapshot, dtype: torch.dtype, hidden: bool) -> NodeModel:
        def restore(path: Path) -> NodeModel:
            # Read whole, since a map would follow a file that is written over.
            weights = safetensors.torch.load(path.read_bytes())
            if "num_relations" in run.summary.model["arguments"]:
                order = self._relations()
                weights = {k: w[order] if w.dim() == 3 else w for k, w in weights.items()}
            return recipe.restore(run.summary, weights, dtype)

        model = run.read(run_folder.WEIGHTS, restore)
        if hidden:
            model.architecture.drop_last_layer()
        model = parallelize(model).eval()
        table = add_vectors(model, self._store.sets, self._settings.embed_dim, dtype=dtype, std=0)
        if table is not None:
            ids = vector_ids(model, self.mode.source)
            with run.file(run_folder.VECTORS) as path:
                new = len(ids) - table._read(path, ids)
            if new and group.rank() == 0:
                print(f"Note: {new:,} new nodes have zeros as learnt vectors.")
        return model

    def _relations(self) -> list[int]:
        """The run's number for each of this graph's edge types."""
        summary, values = self._job.run.summary, self._store.type_values()
        theirs = summary.edge_types or range(summary.model["arguments"]["num_relations"])
        ours = range(self._store.num_types or 0) if values is None else values.to_pylist()
        numbers = {str(name): number for number, name in enumerate(theirs)}
        if new := [name for name in ours if str(name) not in numbers]:
            raise HalographError(
                f"The run never saw the edge type {new[0]!r}. Leave such edges out."
            )
        return [numbers[str(name)] for name in ours]


def asked_by_first_worker(job: Prediction) -> Asked | None:
    """Collective. Under torchrun, only worker 0 has read the ids."""
    own = job.asked
    arrays = [] if own is None else [own.nodes] if own.times is None else [own.nodes, own.times]
    if not (count := group.broadcast_json(len(arrays))):
        return None
    shared = bytes_of_first_worker(np.array(arrays, np.int64).tobytes())
    return Asked(*np.frombuffer(shared, np.int64).reshape(count, -1).copy())


def _held(nodes: Rows, out: Tensor, wanted: np.ndarray) -> tuple[Rows, Tensor]:
    """Those of the `wanted` nodes [n] that this worker has, and their rows of `out`."""
    place = np.full(nodes.total, -1)
    place[nodes.index.cpu().numpy()] = np.arange(len(nodes))
    own = np.flatnonzero(place[wanted] >= 0)
    return Rows(own, len(wanted), "node"), out[torch.from_numpy(place[wanted[own]]).to(out.device)]
