"""A store's contents as lists in the user's order, to compare with what went in."""

import numpy as np


def node_values(graph, name):
    return graph._store.nodes(name)[graph._store.nodes("position")].tolist()


def edge_values(graph, name):
    return graph._store.edges(name)[np.argsort(graph._store.edges("e_id"))].tolist()


def edge_index(graph):
    store = graph._store
    n_id = store.nodes("n_id")
    ends = np.stack([n_id[store.edges("source")], np.repeat(n_id, np.diff(store.edges("indptr")))])
    return ends[:, np.argsort(store.edges("e_id"))]


def edges_by_id(graph):
    return [tuple(edge) for edge in graph.ids[edge_index(graph)].T.tolist()]
