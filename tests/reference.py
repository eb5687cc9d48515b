"""Awkward graphs, and the comparison of a sharded model with plain PyG."""

import copy

import numpy as np
import torch
from torch_geometric.data import Data

import halograph as hg


def awkward_graph(nodes=60, edges=300, features=5, seed=0):
    """Directed, with duplicates, repeated self-loops, a zero weight, a hub and isolated nodes."""
    rng = np.random.default_rng(seed)
    edge_index = rng.integers(0, nodes - 2, (2, edges))
    edge_index[1, : edges // 5] = 3
    edge_index = np.hstack([edge_index, edge_index[:, :7], [[4, 4, 9], [4, 4, 9]]])
    edge_index = edge_index[:, rng.permutation(edge_index.shape[1])]
    weight = rng.random(edge_index.shape[1]) + 0.1
    weight[0] = 0
    return Data(
        edge_index=torch.from_numpy(edge_index),
        edge_weight=torch.from_numpy(weight),
        edge_attr=torch.from_numpy(rng.standard_normal((edge_index.shape[1], 3))),
        edge_type=torch.from_numpy(rng.integers(0, 3, edge_index.shape[1])),
        x=torch.from_numpy(rng.standard_normal((nodes, features))),
        y=torch.from_numpy(rng.integers(0, 3, nodes)),
    )


def assert_equal(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)


def compare_with_plain(graph, data, make_model, edge_inputs=(), *, trainable=True):
    """On a worker: two training passes and one evaluation give plain PyG's outputs and state.

    A deep copy of the parallelized model evaluates, and its state must load in a fresh plain one.
    The model is called with x, edge_index and the named `edge_inputs`. If `trainable`, their
    gradients are compared too.
    """
    plain = make_model().double()
    model = hg.parallelize(copy.deepcopy(plain))
    shard = hg.Shard(graph)
    whole = [data[name].clone() for name in ("x", *edge_inputs)]
    own = [getattr(shard, name) for name in ("x", *edge_inputs)]
    for rows in (*whole, *own):
        rows.requires_grad_(trainable and rows.is_floating_point())

    for _ in range(2):  # The second pass meets the caches, and accumulates.
        expected = plain(whole[0], data.edge_index, *whole[1:])
        out = model(own[0], shard.edge_index, *own[1:])
        assert_equal(shard.gather(out), expected)
        if not expected.requires_grad:
            break
        target = torch.randn_like(expected)
        (expected * target).tanh().sum().backward()
        hg.sum((out * shard.scatter(target)).tanh()).backward()

    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_equal(ours.grad, theirs.grad)
    for at, (ours, theirs) in enumerate(zip(own, whole, strict=True)):
        if theirs.requires_grad:
            assert_equal(ours.grad, theirs.grad[(shard.e_id if at else shard.n_id).cpu()])
    assert_equal(model.state_dict(), plain.state_dict())
    with torch.no_grad():
        copied, fresh = copy.deepcopy(model).eval(), make_model().double().eval()
        fresh.load_state_dict(copied.state_dict())
        out = shard.gather(copied(own[0], shard.edge_index, *own[1:]))
        for other in (plain.eval(), fresh):
            assert_equal(out, other(whole[0], data.edge_index, *whole[1:]))
