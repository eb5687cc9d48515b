"""A `HeteroData` as it was at a time, in plain PyG."""

import torch
from torch_geometric.data import Batch


def cut(data, time, *, strict=False):
    """With all nodes, and only the edges that exist by then. If `strict`, those before that time,
    and the undated edges from an older node into one of that very time."""
    kept = {}
    for (source, name, target), edges in data.edge_items():
        never = torch.full((edges.num_edges,), -torch.inf, dtype=torch.float64)
        sources, targets = (
            torch.as_tensor(data[nodes].time)[ends] if "time" in data[nodes] else never
            for nodes, ends in zip((source, target), edges.edge_index, strict=True)
        )
        others = torch.maximum(edges.get("time", never), sources)
        is_past = (others < time) if strict else (others <= time)
        is_there = targets < time if strict and "time" in edges else targets <= time
        kept[source, name, target] = is_past & is_there
    return data.edge_subgraph(kept)


def batches_of_the_past(data, input_nodes, input_time, batch_size, transform, **_):
    """For PyG's NeighborLoader with times and all neighbours: each seed has a copy of its past."""
    (name, nodes), batches = input_nodes, []
    for rows in torch.arange(len(nodes)).split(batch_size):
        batch = Batch.from_data_list([cut(data, time) for time in input_time[rows]])
        seeds, places = batch[name].ptr[:-1] + nodes[rows], torch.arange(batch[name].num_nodes)
        batch = batch.subgraph({name: torch.cat([seeds, places[~torch.isin(places, seeds)]])})
        batch[name].update({"input_id": rows, "seed_time": input_time[rows]})
        batch[name].batch_size = len(rows)
        batches.append(transform(batch))
    return batches
