"""What DGL needs before it can train on two workers. It takes the Parquet folder, and its own."""

import sys

import dgl
import pandas as pd
import pymetis
import torch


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
