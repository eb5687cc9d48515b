"""Graphs with several kinds of node: an epoch of PyG's `to_hetero`, and scores from a schema."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.nn import to_hetero
from torch_geometric.transforms import ToSparseTensor, ToUndirected

import halograph as hg
from benchmarks.contenders.commands import Train
from benchmarks.contenders.pyg_peer import PygModel
from benchmarks.contenders.training import Epoch, layer_sizes, read

_SHARES = {"event": 0.6, "user": 0.3, "item": 0.1}


def dealt(folder: str) -> tuple[HeteroData, str]:
    """A plain graph's nodes in three sets, its edges in nine, and the set with labels."""
    x, edge_index, y, split = read(folder, "x", "edge_index", "y", "split")
    data, bounds = HeteroData(), (np.cumsum([0, *_SHARES.values()]) * len(x)).round().astype(int)
    firsts, sets = (
        torch.tensor(bounds),
        torch.bucketize(edge_index, torch.tensor(bounds), right=True) - 1,
    )
    for target, name in enumerate(_SHARES):
        own = slice(*bounds[target : target + 2])
        data[name].x = x[own].clone()
        if name == "user":
            data[name].y, data[name].train_mask = y[own], split[own] == 0
        for source, other in enumerate(_SHARES):
            kept = (sets[0] == source) & (sets[1] == target)
            data[other, "to", name].edge_index = (
                edge_index[:, kept] - firsts[[source, target], None]
            )
    return data, "user"


def dblp(folder: str) -> tuple[HeteroData, str]:
    data, authors = HeteroData(), pd.read_parquet(f"{folder}/nodes_author.parquet")
    for name in ("author", "paper", "term", "venue"):
        table = pd.read_parquet(f"{folder}/nodes_{name}.parquet")
        x = np.stack(table["x"]) if "x" in table else np.eye(len(table))
        data[name].x = torch.tensor(x, dtype=torch.float32)
        if name != "paper":
            edges = pd.read_parquet(f"{folder}/edges_paper_{name}.parquet")
            data["paper", "to", name].edge_index = torch.tensor(edges.to_numpy(np.int64).T.copy())
    data["author"].y = torch.tensor(authors["label"].to_numpy(np.int64))
    data["author"].train_mask = torch.tensor((authors["split"] == "train").to_numpy())
    return ToUndirected()(data), "author"


class ToHetero(Epoch):
    """In plain PyG, with each relation's edges sorted by target."""

    def __init__(
        self, inputs: dict, device: str, model: str, layers: int, width: int, **rest
    ) -> None:
        data, self.on = dblp(inputs["data"]) if inputs.get("data") else dealt(inputs["graph"])
        sizes = layer_sizes(-1, width, int(data[self.on].y.max()) + 1, layers)
        loops = {"add_self_loops": False} if model == "gat" else {}
        plain = PygModel(model, [((-1, -1), out) for _, out in sizes], **rest, **loops)
        self.model, self.data = to_hetero(plain, data.metadata()).to(device), data.to(device)
        self.edges = self.connect()
        with torch.no_grad():  # Gives the layers their sizes.
            self.model(self.data.x_dict, self.edges)

    def connect(self) -> dict:
        return self.data.sort(sort_by_row=False).edge_index_dict

    def loss(self) -> Tensor:
        nodes = self.data[self.on]
        out = self.model(self.data.x_dict, self.edges)[self.on]
        return F.cross_entropy(out[nodes.train_mask], nodes.y[nodes.train_mask])


class ToHeteroCsr(ToHetero):
    def connect(self) -> dict:
        return ToSparseTensor(layout=torch.sparse_csr)(self.data).adj_t_dict


class Script(ToHetero):
    """The same, with the two lines."""

    def connect(self) -> dict:
        self.data, self.model = hg.distribute(self.data), hg.parallelize(self.model)
        return self.data.edge_index_dict


class FromSchema(Train):
    """The schema is the draft of the case's folder, unedited. With `until`, the tables lose their
    rows of a later `date`, as RelBench hides those from all test predictions."""

    def load(self) -> None:
        folder = Path(self.fields["data"])
        if until := self.fields.get("until"):
            (earlier := self.out.with_name("tables")).mkdir()
            for path in folder.glob("*.parquet"):
                table = pd.read_parquet(path)
                if "date" in table and not path.name.startswith("task_"):
                    table = table[table["date"] <= until]
                table.to_parquet(earlier / path.name, index=False)
            folder = earlier
        schema = self.fields["schema"] = self.out.with_name("schema.toml")
        draft = ["halograph", "schema", folder, "--out", schema]
        subprocess.run([sys.executable, "-m", *draft], check=True, capture_output=True)

    def figures(self) -> dict[str, float]:
        figures = super().figures()
        is_error = self._summary["metric"] == "mae"
        return {"Test score": figures["Test score"] / 100} if is_error else figures
