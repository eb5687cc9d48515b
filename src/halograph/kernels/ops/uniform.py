"""Drawing a few of each node's edges, all with the same chance, as `draws.draw` does."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.kernels.check import Sample
from halograph.kernels.draws.draw import FEW, draw_edges
from halograph.kernels.registry import Operation, Variant


@Operation
def draw_uniformly(
    starts: Tensor,
    degrees: Tensor,
    ids: Tensor,
    indptr: Tensor,
    key: Tensor,
    fanout: int,
    size: int,
) -> Tensor:
    """[size]: the edges drawn, node after node, and then -1. All tensors are int64.

    Node i has `degrees[i]` edges from `starts[i]` on, and its draws depend on `key` [1] and
    `ids[i]` alone. It gets `fanout` of them, or all if it has fewer, from `indptr[i]` on.
    """
    nodes = (each.cpu().numpy() for each in (starts, starts + degrees, ids))
    weight = np.frombuffer(b"", np.float32)  # Read-only, as a sampler's: they share compiled code.
    no_filters = (weight, np.empty(0, np.int8), np.empty(0, np.int64))
    edges = np.full(size, -1)
    draw_edges(*nodes, fanout, int(key), *no_filters, edges, np.empty(0))
    return torch.from_numpy(edges).to(starts.device)


def _variant(
    starts: Tensor,
    degrees: Tensor,
    ids: Tensor,
    indptr: Tensor,
    key: Tensor,
    fanout: int,
    size: int,
) -> Variant:
    return starts.device, torch.int64, min(fanout, FEW), fanout <= FEW


@draw_uniformly.example(_variant, cases=[(True,), (False,)])
def _example(sample: Sample, is_few: bool) -> tuple[object, ...]:
    fanout = min(sample.width, FEW) if is_few else FEW + 1
    degrees = torch.tensor([0, 1, fanout, fanout + 1, 2 * fanout + 3, 2**33 if is_few else 700])
    indptr = F.pad(degrees.clamp(max=fanout).cumsum(0), (1, 0))
    given = (degrees.cumsum(0), degrees, 7 ** torch.arange(6), indptr, torch.tensor([3**39]))
    return *(each.to(sample.device) for each in given), fanout, 6 * fanout
