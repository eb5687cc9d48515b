"""What the loaders draw, against the edges as they were given."""

import itertools
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_equal, awkward_graph
from scipy.stats import chisquare

import halograph as hg
from halograph.cluster import group
from halograph.kernels.draws.draw import number_sources
from halograph.kernels.draws.hashing import shuffled

DATA = awkward_graph()
SEEDED = settings(derandomize=True, deadline=None, max_examples=25, database=None)


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return hg.build(tmp_path_factory.mktemp("loaders") / "store", DATA)


def hops(batch):
    return batch.e_id.cpu().split(batch.num_sampled_edges)


@SEEDED
@given(
    seeds=st.lists(st.integers(0, 59), min_size=1, max_size=9, unique=True),
    fanouts=st.lists(st.sampled_from([-1, 0, 1, 3, 40]), min_size=1, max_size=3),
)
def test_a_batch_is_a_true_part_of_the_graph(graph, seeds, fanouts):
    (batch,) = hg.NeighborLoader(graph, num_neighbors=fanouts, batch_size=9, input_nodes=seeds)
    assert batch.n_id[: batch.batch_size].tolist() == seeds
    assert len(batch.n_id.unique()) == batch.num_nodes
    assert_equal(batch.n_id[batch.edge_index], DATA.edge_index[:, batch.e_id])
    for name in ("x", "y", "edge_weight", "edge_attr", "edge_type"):
        assert_equal(batch[name], DATA[name][batch.e_id if "edge" in name else batch.n_id])
    degree, reached = DATA.edge_index[1].bincount(minlength=60), set(seeds)
    for fanout, edges in zip(fanouts, hops(batch), strict=True):
        source, target = DATA.edge_index[:, edges]
        wanted = {n: degree[n] if fanout < 0 else min(degree[n], fanout) for n in reached}
        assert len(edges.unique()) == len(edges)
        assert Counter(target.tolist()) == Counter({n: int(count) for n, count in wanted.items()})
        reached |= set(source.tolist())
    assert set(batch.n_id.tolist()) == reached


@SEEDED
@given(count=st.integers(1, 5000), key=st.integers(0, 2**63 - 1))
def test_a_shuffle_is_a_permutation_in_any_pieces(count, key):
    pieces = [shuffled(0, count // 3, count, key), shuffled(count // 3, count, count, key)]
    assert sorted(np.concatenate(pieces)) == list(range(count))


@pytest.mark.parametrize("num_nodes", [50, 2**31], ids=["by table", "by sorting"])
def test_sources_are_numbered_after_the_known_nodes(num_nodes):
    sources = np.random.default_rng(0).integers(50, size=60).astype(np.int32)
    places, nodes = number_sources(
        np.array([sources[0], 3, sources[0]], np.int64), sources, num_nodes
    )
    assert nodes[3:].tolist() == sorted(set(sources) - {sources[0], 3})
    assert (nodes[places].tolist(), places[0]) == (sources.tolist(), 0)


def stars(path, weights, copies=3000):
    """Many hubs, with an edge from each of the same few leaves. Edge e is from leaf e % leaves."""
    leaves, hubs = np.arange(len(weights)), len(weights) + np.arange(copies)
    edges = np.stack([np.tile(leaves, copies), hubs.repeat(len(leaves))])
    return hg.build(path / "stars", edges, edge_weight=np.tile(weights, copies) * 1.0), hubs


def draws(graph, hubs, fanout, **options):
    """[hubs, fanout]: the leaves drawn."""
    loader = hg.NeighborLoader(
        graph, num_neighbors=[fanout], batch_size=len(hubs), input_nodes=hubs, **options
    )
    (batch,) = loader
    return batch.n_id[batch.edge_index[0]].view(len(hubs), -1).sort().values.numpy()


@pytest.mark.parametrize("weighted", [False, True])
def test_each_pair_of_neighbours_is_as_likely_as_by_drawing_one_at_a_time(tmp_path, weighted):
    weights = np.array([1, 2, 3, 6, 8])
    counts = Counter(map(tuple, draws(*stars(tmp_path, weights), 2, weighted=weighted)))
    p = weights / weights.sum() if weighted else np.full(5, 0.2)
    pairs = list(itertools.combinations(range(5), 2))
    expected = [3000 * p[a] * p[b] * (1 / (1 - p[a]) + 1 / (1 - p[b])) for a, b in pairs]
    assert chisquare([counts[pair] for pair in pairs], expected).pvalue > 0.01


def test_many_neighbours_are_drawn_uniformly_too(tmp_path):
    drawn = draws(*stars(tmp_path, np.ones(400), copies=300), 40)
    assert chisquare(np.bincount(drawn.ravel(), minlength=400)).pvalue > 0.01


def test_an_edge_of_no_weight_is_never_drawn(tmp_path):
    assert draws(*stars(tmp_path, [0, 0, 1], copies=9), 2, weighted=True).tolist() == [[2]] * 9


@pytest.mark.parametrize("shuffle", [False, True])
def test_each_seed_is_used_once_and_workers_get_as_many_batches(run, graph, shuffle):
    def seeds():
        options = {"batch_size": 4, "input_nodes": range(10, 19), "shuffle": shuffle}
        loader = hg.NeighborLoader(graph, num_neighbors=[2], **options)
        return group.all_gather_json([b.n_id[: b.batch_size].tolist() for b in loader])

    first, second = run(seeds, workers=2)
    assert [len(a) + len(b) for a, b in zip(first, second, strict=True)] == [4, 4, 1]
    used = [seed for a, b in zip(first, second, strict=True) for seed in a + b]
    assert sorted(used) == list(range(10, 19))
    assert (used == sorted(used)) != shuffle


def test_epochs_differ_and_can_be_repeated(graph):
    loader = hg.NeighborLoader(graph, num_neighbors=[2, 2], batch_size=30, input_nodes="train")
    first, second = ([batch.e_id.tolist() for batch in loader] for _ in range(2))
    loader.epoch = 1
    assert first != second == [batch.e_id.tolist() for batch in loader]


def test_a_split_is_the_one_that_a_shard_has(run, graph):
    def own_mask():
        with pytest.raises(hg.HalographError, match="not in your order"):
            seeds_of(graph, hg.Shard(graph).val_mask)

    shard = hg.Shard(graph)
    assert seeds_of(graph, "valid") == sorted(shard.n_id[shard.val_mask].tolist())
    assert seeds_of(graph, "valid") == seeds_of(graph, shard.val_mask)
    run(own_mask, workers=2)


def pairs_of(edge_index):
    return {frozenset(pair) for pair in edge_index.T.tolist()}


@pytest.mark.parametrize("given_split", [False, True])
def test_no_message_passes_between_the_ends_of_a_predicted_or_held_out_edge(
    run, tmp_path, given_split
):
    edges = torch.cat([DATA.edge_index, DATA.edge_index.flip(0)[:, :150]], 1)
    split = np.random.default_rng(0).choice(3, edges.size(1), p=[0.8, 0.1, 0.1])
    graph = hg.build(tmp_path / "store", edges, edge_split=split if given_split else None)

    def check():
        def predicted(batch):
            own = batch.n_id[batch.edge_label_index[:, batch.edge_label == 1]].T.tolist()
            return [pair for part in group.all_gather_json(own) for pair in part]

        options = {"num_neighbors": [-1, -1], "batch_size": 50, "negatives": 2, "shuffle": True}
        loaders = [hg.LinkNeighborLoader(graph, edges=s, **options) for s in ("valid", "test")]
        held_out = [pair for loader in loaders for batch in loader for pair in predicted(batch)]
        hidden, trained = {*map(frozenset, held_out)}, []
        for batch in hg.LinkNeighborLoader(graph, **options):
            now = predicted(batch)
            trained += now
            passing = pairs_of(batch.n_id[batch.edge_index])
            assert passing
            assert not passing & (hidden | {*map(frozenset, now)})
            negatives = batch.n_id[batch.edge_label_index[:, batch.edge_label == 0]]
            assert negatives.size(1) == 2 * batch.edge_label.sum()
            assert not pairs_of(negatives) & (pairs_of(edges) - hidden)
        assert not hidden & {*map(frozenset, trained)}
        return held_out, trained

    held_out, trained = run(check, workers=2)
    if given_split:
        assert sorted(held_out) == sorted(edges.T[split > 0].tolist())
    else:
        assert sorted(held_out + trained) == sorted(edges.T[edges[0] != edges[1]].tolist())
        assert 0.08 < len(held_out) / edges.size(1) < 0.22


def test_given_pairs_hide_their_reverse_and_their_duplicate(tmp_path):
    graph = hg.build(tmp_path / "store", [[0, 1, 0, 2], [1, 0, 1, 1]])
    options = {"num_neighbors": [-1], "batch_size": 1, "negatives": 0}
    (batch,) = hg.LinkNeighborLoader(graph, edges=[[0], [1]], **options)
    assert batch.e_id.tolist() == [3]
    assert batch.n_id[batch.edge_label_index].tolist() == [[0], [1]]


def test_one_jobs_end_leaves_another_alone_and_neither_maps_shared_memory(graph, serve):
    other = serve(graph.path)
    options = {"num_neighbors": [2], "batch_size": 20}
    running = iter(hg.NeighborLoader(graph, **options))
    first = next(running).x
    expected = [batch.x for batch in hg.NeighborLoader(samplers=[other.address], **options)]
    for process in ("self", other.pid):
        maps = Path(f"/proc/{process}/maps").read_text()
        assert re.search(rf" r--s .*{graph.path}/nodes.0.x.npy", maps)
    assert "/dev/shm" not in maps
    other.terminate()
    assert other.wait(10) == 0
    assert_equal([first, *(batch.x for batch in running)], expected)


def seeds_of(graph, nodes):
    loader = hg.NeighborLoader(graph, num_neighbors=[1], batch_size=99, input_nodes=nodes)
    return [node for batch in loader for node in batch.n_id[: batch.batch_size].tolist()]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32], ids=str)
def test_a_mask_of_any_type_names_its_nodes(graph, dtype):
    mask = torch.zeros(60, dtype=dtype)
    assert seeds_of(graph, mask) == []
    mask[[7, 20, 59]] = 1
    for form in (mask, mask.numpy(), mask.tolist(), mask[:, None]):
        assert seeds_of(graph, form) == [7, 20, 59]


def test_zeros_and_ones_are_nodes_unless_they_may_be_a_mask(graph, tmp_path):
    assert seeds_of(graph, [1, 0, 1]) == [1, 0, 1]
    assert seeds_of(graph, [1] * 20) == [1] * 20
    pair = hg.build(tmp_path / "pair", [[0], [1]])
    assert seeds_of(pair, [False, True]) == [1]
    with pytest.raises(hg.HalographError, match="may be a mask or node indices"):
        seeds_of(pair, [0, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_neighbors": 5}, "a number for each"),
        ({"num_neighbors": [-2]}, "a number for each"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"input_nodes": [60]}, "from 0 to 59"),
        ({"input_nodes": [-1]}, "from 0 to 59"),
        ({"input_nodes": "all"}, "one of 'train'"),
        ({"input_nodes": [True, False]}, "node indices"),
        ({"input_nodes": [0, 1] * 29}, r"looks like a mask, but has shape \[58\]"),
        ({"samplers": ["nowhere"]}, "HOST:PORT"),
    ],
)
def test_bad_arguments(graph, options, message):
    with pytest.raises(hg.HalographError, match=message):
        hg.NeighborLoader(graph, **{"num_neighbors": [1], "batch_size": 1} | options)
