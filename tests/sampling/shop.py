"""A shop's tables, with times and foreign keys, and their store."""

import numpy as np
import pandas as pd
import pyarrow as pa

from halograph.importing.contents import EdgeRows, NodeRows
from halograph.importing.scratch import Scratch
from halograph.importing.union import unite
from halograph.importing.writing.write import write_store
from halograph.store.format import Store
from halograph.store.labels import Labels

LAST_TIME = 12
SIZES = {"customer": 14, "item": 6, "order": 50, "tag": 2}
DATED = ("customer", "order")
# Each has a source, a target and a size. A key has a row for each order.
LINKS = {
    "by": ("order", "customer", None),
    "of": ("order", "item", None),
    "rates": ("customer", "item", 60),
    "follows": ("customer", "customer", 50),
    "gift": ("customer", "order", 150),
    "tags": ("tag", "item", 0),
}
REVERSED = ("by", "of", "rates")


def tables(seed, first_time=0, first_id=0):
    """Full of ties, duplicates and loops. Dated rows have ids from `first_id` on."""
    rng, made = np.random.default_rng(seed), {}
    for name, size in SIZES.items():
        ids = np.arange(size) + first_id * (name in DATED)
        made[name] = pd.DataFrame({"id": ids, "x": rng.normal(size=size)})
        if name in DATED:
            made[name]["time"] = rng.integers(first_time, LAST_TIME, size)
    made["customer"]["time"] = (made["customer"]["time"] + first_time) // 2
    made["order"]["y"] = rng.integers(3, size=SIZES["order"])
    for name, (source, target, size) in LINKS.items():
        sources = made[source]["id"] if size is None else rng.choice(made[source]["id"], size)
        targets = rng.choice(made[target]["id"], len(sources))
        made[name] = pd.DataFrame({"source": sources, "target": targets})
    made["rates"]["time"] = rng.integers(first_time, LAST_TIME, len(made["rates"]))
    made["rates"]["stars"] = rng.random(len(made["rates"]))
    return made


def build(path, tables, time_kind="integer"):
    def times(table):
        return table["time"].to_numpy() if time_kind and "time" in table else None

    nodes, edges = [], []
    for width, name in enumerate(["tag", "item", "order", "customer"]):
        table = tables[name]
        arrays = {"x": np.outer(table["x"], 1 + np.arange(width))} if width else {}
        arrays |= {"y": table["y"].to_numpy()} if "y" in table else {}
        labels, values = Labels("class", 3) if "y" in table else None, pa.array(table["id"])
        given = {"arrays": arrays, "values": {"ids": values}, "labels": labels}
        nodes.append(NodeRows(name=name, count=len(table), time=times(table), **given))
    for name, (source, target, size) in LINKS.items():
        table = tables[name]
        stars = table["stars"].to_numpy() if "stars" in table else None
        rows = EdgeRows(
            name=name,
            source_set=source,
            target_set=target,
            source=pd.Index(tables[source]["id"]).get_indexer(table["source"]),
            target=pd.Index(tables[target]["id"]).get_indexer(table["target"]),
            arrays={} if stars is None else {"edge_weight": stars, "edge_attr": -stars[:, None]},
            time=times(table),
            reverse=name in REVERSED,
            is_key=size is None,
        )
        edges.append(rows)
    path.mkdir()
    scratch = Scratch(path, None)
    write_store(path, unite(nodes, edges, time_kind, scratch), scratch)
    return Store(path)
