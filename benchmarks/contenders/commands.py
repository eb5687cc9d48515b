"""Whole commands, each in a new interpreter: importing files, and getting to the first epoch."""

import json
import resource
import subprocess
import sys
import tempfile

from benchmarks.contenders.job import Job

# What DGL needs before it can train on two workers.
DGL_IMPORT = """
import sys
import dgl, pandas as pd, pymetis, torch

def by_pymetis(graph, parts, **_):  # conda-forge's DGL refuses the 32-bit METIS that it links to.
    # Only for undirected graphs. DGL itself would first spend time to make any graph so.
    indptr, indices, _ = graph.adj_tensors("csr")
    adjacency = pymetis.CSRAdjacency(indptr.numpy(), indices.numpy())
    return torch.tensor(pymetis.part_graph(parts, adjacency, recursive=False).vertex_part)

dgl.distributed.partition.metis_partition_assignment = by_pymetis

edges, nodes = (pd.read_parquet(f"{sys.argv[1]}/{name}.parquet") for name in ("edges", "nodes"))
ids = pd.Index(nodes.pop("id"))
ends = tuple(torch.from_numpy(ids.get_indexer(edges[end])) for end in ("source", "target"))
graph = dgl.graph(ends, num_nodes=len(ids))
for name in ("label", "split"):
    graph.ndata[name] = torch.tensor(nodes.pop(name).to_numpy())
graph.ndata["x"] = torch.tensor(nodes.to_numpy()).contiguous()
dgl.distributed.partition_graph(graph, "graph", 2, sys.argv[2])
"""

DGL_EPOCH = """
import json, sys
from benchmarks.contenders.dgl_epoch import Dgl

job = Dgl(**json.loads(sys.argv[1]))
job.load()
print("epoch 1", float(job.step()), flush=True)
"""


class Command(Job):
    """A step lasts until a line of the output starts with `mark`, or else until the output ends."""

    arguments: list
    mark: str | None = None

    def __init__(self) -> None:
        self.out = tempfile.TemporaryDirectory()

    def step(self) -> None:
        command = [sys.executable, *map(str, self.arguments)]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self._marked = any(
            self.mark and line.startswith(self.mark) for line in self._process.stdout
        )

    def rest(self) -> None:
        self._process.communicate()
        if self._process.returncode or (self.mark and not self._marked):
            raise RuntimeError(f"The command failed, with exit code {self._process.returncode}.")

    def peak_bytes(self) -> int:
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024


class Import(Command):
    def __init__(self, inputs: dict, device: str) -> None:
        super().__init__()
        edges, nodes = (f"{inputs['parquet']}/{name}.parquet" for name in ("edges", "nodes"))
        self.arguments = ["-m", "halograph", "import", edges, "--nodes", nodes, "--label", "label"]
        self.arguments += ["--out", f"{self.out.name}/store", "--overwrite"]


class DglImport(Command):
    def __init__(self, inputs: dict, device: str) -> None:
        super().__init__()
        self.arguments = ["-c", DGL_IMPORT, inputs["parquet"], self.out.name]


class FirstEpoch(Command):
    mark = "epoch 1"

    def __init__(self, inputs: dict, device: str, width: int, **options) -> None:
        super().__init__()
        options |= {"hidden": width, "device": device, "epochs": 1, "out": f"{self.out.name}/run"}
        flags = [f"--{name}={value}" for name, value in options.items()]
        self.arguments = ["-m", "halograph", "train", inputs["store"], *flags, "--overwrite"]


class DglFirstEpoch(Command):
    mark = "epoch 1"

    def __init__(self, **arguments) -> None:
        super().__init__()
        self.arguments = ["-c", DGL_EPOCH, json.dumps(arguments)]
