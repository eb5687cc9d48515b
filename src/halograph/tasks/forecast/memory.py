"""Predicting each worker's peak resident memory, by adding up what it holds."""

import numpy as np

from halograph.partition.placement import MOST_REFINED_EDGES
from halograph.tasks.forecast.probes import NodeCosts
from halograph.tasks.forecast.workload import Shares, Workload

USUAL_PROCESS = 450 * 2**20  # Where the system does not say.
_NODE_INDEX = 160  # Bytes per own node: labels, masks, scales, and each matrix's row bounds.
_CUT_EDGE = 16  # Per cut edge of a plan: its entry, the transposed one, and where its value is.
_MESSAGE = 40  # Per row sent or received: its unit entry, and its row bounds.
_LOOK_UP_COPIES = 3
_PLANNING_EDGE, _PLANNING_CUT_EDGE = 13, 110  # Held for a moment while a plan is made.
_PLACING_EDGE, _PLACING_NODE = 6, 100  # Held by worker 0 for the whole graph, at the start.


def peak_bytes(workload: Workload, shares: Shares, node: NodeCosts, process: float) -> np.ndarray:
    """[workers]: given the bytes of a `process` that has trained on next to nothing."""
    nodes, whole, train = shares
    size, activation = workload.dtype.itemsize, workload.activation_dtype.itemsize
    train_share = train.edges.sum() / max(whole.edges.sum(), 1)

    # Small activations bypass the pool, so a probe may have seen none.
    activations = max(node.pooled_bytes, activation * sum(workload.widths[1:]))
    features = 2 * size * workload.features  # And their sum over the neighbours.
    held = nodes * (features + activations + _NODE_INDEX) + 5.0 * workload.weight_bytes
    held += 2 * nodes.sum()  # The placement.
    # A share of the table, its two moments and its best copy. Rows looked up have gradients.
    held += 4 * size * workload.features * workload.learns_inputs * nodes.mean()
    held += _LOOK_UP_COPIES * workload.looked_up_bytes(nodes)

    # Three plans: of all edges, and of those into training nodes and into validation nodes.
    # The last two are taken to be 1.4 times the training plan, with its transpose.
    entry = 4 + 2 * size * workload.weighted
    for traffic, plans, copies in ((whole, 1, 1), (train, 1.4, 2.4)):
        held += entry * copies * (traffic.edges - traffic.cut_in)
        held += plans * _CUT_EDGE * traffic.cut_in
        held += plans * _MESSAGE * (traffic.rows_sent + traffic.rows_received)
    row_bytes = max([size * workload.features, *(activation * w for w in workload.summed_widths)])
    held += row_bytes * (whole.rows_sent + whole.rows_received)

    def planning(edges: np.ndarray, cut: np.ndarray) -> np.ndarray:
        return _PLANNING_EDGE * edges + _PLANNING_CUT_EDGE * cut

    loss = 3 * size * workload.outputs * nodes * train_share
    training = held + np.maximum(loss, planning(train.edges, train.cut_in) / 2)
    starting = size * workload.features * nodes + planning(whole.edges, whole.cut_in)
    peak = np.maximum(training, starting)
    if len(nodes) > 1:
        edges = whole.edges.sum()
        per_edge = 4 + _PLACING_EDGE * (edges <= MOST_REFINED_EDGES)
        peak[0] = max(peak[0], per_edge * edges + _PLACING_NODE * nodes.sum())
    return (process + peak).astype(np.int64)
