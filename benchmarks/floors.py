"""The least time that the machine's measured rates allow."""

from itertools import pairwise


def of_epoch(graph: dict, row: dict, rates: dict) -> dict:
    """Dense products at the measured rate, plus the sums' bytes at the measured bandwidth.

    Only the least work counts. A first sum over constant features is kept, each other one runs at
    the narrower width, and the last sum and root weight serve only the training nodes. A sum reads
    an index and a row for each edge, and writes each result once. All else is free, attention's
    scores too.
    """
    nodes, attends = graph["nodes"], row["model"] == "gat"
    widths = [graph["features"], *[row["width"]] * (row["layers"] - 1), graph["classes"]]
    flops = count = 0
    for layer, (inputs, outputs) in enumerate(pairwise(widths)):
        last = layer == row["layers"] - 1
        targets, edges = (graph[f"train_{key}" if last else key] for key in ("nodes", "edges"))
        rows = nodes + (targets if row["model"] == "sage" else 0)
        flops += (3 if layer else 2) * 2 * rows * inputs * outputs
        if layer or attends:
            width = outputs if attends else min(inputs, outputs)
            count += 4 * (2 * edges * (width + 1) + (targets + nodes) * width)
    dense, sparse = flops / rates["flops"], count / rates["bytes"]
    return {"flops": flops, "bytes": count, "dense": dense, "seconds": dense + sparse}


def of_product(graph: dict, width: int, bytes_per_second: float) -> dict:
    """On a card: 32-bit row pointers and columns and the operand read once, and the result
    written once."""
    count = 4 * (graph["nodes"] + 1 + graph["edges"] + 2 * graph["nodes"] * width)
    return {"bytes": count, "seconds": count / bytes_per_second}
