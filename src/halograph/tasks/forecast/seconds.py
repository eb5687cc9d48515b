"""Predicting the time of a steady training epoch."""

import numpy as np

from halograph.tasks.forecast.probes import EdgeCosts, NodeCosts
from halograph.tasks.forecast.workload import Shares, Workload

# Assumed, not measured by a probe: the CPU time that a transfer takes at each of its ends.
_BYTE_SECONDS = 0.5e-9
_MESSAGE_SECONDS = 50e-6
_ALL_REDUCES = 9  # Two for the loss, three for the gradients, and four votes on what is kept.


def epoch_seconds(
    workload: Workload,
    shares: Shares,
    node: NodeCosts,
    edge: dict[int, EdgeCosts],
    link: float,
    speedup: float,
) -> np.ndarray:
    """[workers]: each one's time, without waiting for slower ones.

    `link` is in bits a second each way. A worker computes `speedup` times as fast as the probes.
    """
    workers = len(shares.nodes)
    seconds = node.step_seconds + node.seconds * shares.nodes / speedup
    for width, traffic in workload.products(shares):
        row_bytes = width * workload.activation_dtype.itemsize
        rows = traffic.rows_sent + traffic.rows_received
        local = edge[width].local * (traffic.edges - traffic.cut_in) / speedup
        # A cut edge is added up at one of its ends, and a message is one more entry at the other.
        cut = edge[width].cut * (traffic.cut_in + traffic.cut_out + rows) / 2 / speedup
        handling = _BYTE_SECONDS * row_bytes * rows + 2 * _MESSAGE_SECONDS * traffic.peers
        wire = 8 * row_bytes * np.maximum(traffic.rows_sent, traffic.rows_received) / link
        seconds += 2 * (cut + np.maximum(local + handling, wire))
    from_others = workload.looked_up_bytes(shares.nodes) * (workers - 1) / workers
    seconds += 2 * from_others * (2 * _BYTE_SECONDS + 8 / link) + node.pair_seconds / speedup
    # A ring passes the gradients round twice.
    gradients = 8 * workload.weight_bytes / workers / link
    return seconds + 2 * (workers - 1) * (gradients + _ALL_REDUCES * _MESSAGE_SECONDS)
