"""Plain PyG, with a CSR adjacency."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.contenders.epoch import Epoch, count_classes, layer_sizes, read_nodes
from benchmarks.contenders.job import read
from benchmarks.contenders.pyg_model import PygModel

OPTIONS = {"gcn": {"cached": True}}  # Normalises the adjacency once.


class Pyg(Epoch):
    def __init__(
        self, inputs: dict, device: str, model: str, layers: int, width: int, dropout: float
    ) -> None:
        self.x, self.train, self.y = read_nodes(inputs, device)
        indptr, indices = (array.long() for array in read(inputs["csr"], "indptr", "indices"))
        self.adjacency = torch.sparse_csr_tensor(
            indptr, indices, torch.ones(len(indices)), (len(self.x),) * 2, device=device
        )
        sizes = layer_sizes(self.x.shape[1], width, count_classes(inputs), layers)
        self.model = PygModel(model, sizes, dropout, **OPTIONS.get(model, {})).to(device)

    def loss(self) -> Tensor:
        return F.cross_entropy(self.model(self.x, self.adjacency)[self.train], self.y)
