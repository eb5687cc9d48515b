"""Drawn splits, negatives and heuristics, against plain arithmetic."""

import numpy as np
import pytest
from scipy.stats import chisquare

import halograph as hg
from halograph.runs import split_record
from halograph.runs.split_record import Items, SplitRecord, entries_of
from halograph.sampling import requests
from halograph.sampling.sampler import Sampler
from halograph.splits import negatives, triples
from halograph.splits.nodes import Split, split_of


@pytest.fixture
def build(tmp_path):
    names = iter(range(99))
    return lambda edges, **arrays: hg.build(tmp_path / str(next(names)), edges, **arrays)._store


def draw(store, pairs, count, **options):
    pairs = np.array(pairs)
    request = requests.Negatives(pairs, np.arange(pairs.shape[1]), count, 0, Split(), **options)
    return Sampler(store).ask(request)["negatives"]


def test_every_class_is_in_every_part_whatever_the_order_of_the_rows(build):
    y = np.repeat(["common", "rare", "three", "two", "one"], [190, 4, 3, 2, 1])
    ids, order = np.arange(200) * 3, np.random.default_rng(0).permutation(200)
    store, shuffled = (build([[0], [1]], ids=ids[o], y=y[o]) for o in (slice(None), order))
    drawn = [split_of(store, seed)[store.position] for seed in range(20)]
    assert len({split.tobytes() for split in drawn}) == 20
    for seed, split in enumerate(drawn):
        assert (split_of(shuffled, seed)[shuffled.position] == split[order]).all()
        parts = {name: set(split[y == name]) for name in set(y)}
        assert parts == dict.fromkeys(y[:197], {0, 1, 2}) | {"two": {0, 2}, "one": {0}}  # noqa: RUF024
        assert np.bincount(split[:190]) == pytest.approx([114, 38, 38], abs=2)


def test_a_rare_one_of_several_labels_is_in_every_part(build):
    y = np.stack([np.arange(100) % 2, np.arange(100) < 3], 1)
    store = build([[0], [1]], y=y)
    assert all({*split_of(store, seed)[store.position[:3]]} == {0, 1, 2} for seed in range(20))


def test_a_given_triple_that_is_held_out_is_not_also_trained_on(build):
    edges = [[0, 0, 0, 0, 1, 2], [1, 1, 1, 1, 0, 1]]
    store = build(edges, edge_type=[0, 0, 0, 1, 0, 0], edge_split=[0, 2, 0, 0, 0, 0])
    triples.drop_copies(store, codes := triples.triple_codes(store, 0))
    assert codes[np.argsort(store.e_id)].tolist() == [-1, 2, -1, 0, 0, 0]


def test_training_negatives_meet_held_out_pairs_like_any_other_and_scoring_ones_never(build):
    edges = [[0, 2, 1, 0, 0, 6, 6], [1, 0, 2, 3, 4, 5, 3]]
    store = build(edges, edge_split=[0, 0, 0, 1, 2, 0, 0])
    counts = np.bincount(draw(store, [[0], [1]], 2000)[1, 0])
    assert counts[:3].sum() == 0
    assert chisquare(counts[3:]).pvalue > 0.01
    assert {*draw(store, [[0], [3]], 200, scoring=True)[1, 0]} == {5}  # 6 is only a source.


def test_a_node_without_a_training_edge_is_scored_against_its_like(build):
    ring = np.stack([np.arange(9), (np.arange(9) + 1) % 9])
    leaves = np.stack([np.arange(30) % 9, 9 + np.arange(30)])
    store = build(np.hstack([ring, leaves, [[0], [4]]]), edge_split=[0] * 9 + [2] * 31)
    of_leaf, of_ring = draw(store, [[0, 0], [9, 4]], 100, scoring=True)[1]
    assert (of_leaf >= 9).all()
    assert (of_ring < 9).mean() > 0.95


@pytest.mark.parametrize("way", ["one way", "undirected", "both listed"])
def test_a_bipartite_graph_is_recognised_and_its_negatives_join_its_sides(build, way):
    rng = np.random.default_rng(0)
    edges = rng.integers([[0], [60]], [[60], [80]], size=(2, 300))
    edges = np.hstack([edges, edges + 80])  # Two components.
    listed = np.hstack([edges, edges[::-1]]) if way == "both listed" else edges
    store = build(listed, undirected=way == "undirected")
    structure = Sampler(store).ask(requests.Structure(Split()))
    assert structure == {"bipartite": True, "directed": way == "one way"}
    trained = Sampler(store).ask(requests.Links(0, Split(), np.arange(200), True))["pairs"]
    for options in ({}, {"scoring": True}, {"scoring": True, "candidates": edges.ravel()}):
        sources, targets = draw(store, trained, 5, **options) % 80
        assert (sources < 60).all()
        assert (targets >= 60).mean() > 0.99  # In training, a user without an edge has no side.


@pytest.mark.parametrize("way", ["one way", "undirected", "both listed"])
def test_a_few_stray_edges_hide_no_sides_and_many_do(build, way):
    rng = np.random.default_rng(0)
    picks, stray = rng.integers([[0], [60]], [[60], [80]], (2, 400)), rng.integers(60, size=(2, 99))
    for count in (5, 99):
        edges = np.hstack([picks, stray[:, :count]])
        listed = np.hstack([edges, edges[::-1]]) if way == "both listed" else edges
        store = build(listed, undirected=way == "undirected")
        assert Sampler(store).ask(requests.Structure(Split()))["bipartite"] == (count == 5)
        # Without directions, user 12 could be on either side: it has one pick and one stray edge.
        wrong = {node for node in draw(store, picks, 1)[1, :, 0] if node < 60}
        assert (wrong <= ({12} if way == "both listed" else set())) == (count == 5)


def test_a_scored_end_is_replaced_by_one_of_its_role(build):
    rng = np.random.default_rng(0)
    kind = rng.permutation(90) % 3  # Users pick items, which have tags.
    users, items, tags = (np.flatnonzero(kind == k) for k in range(3))
    edges = np.hstack(
        [[rng.choice(e, 200) for e in ends] for ends in ((users, items), (items, tags))]
    )
    found = draw(build(edges, edge_split=[0] * 400), edges, 1, scoring=True)[..., 0]
    assert (kind[found] == kind[edges]).mean() > 0.99


@pytest.mark.parametrize("way", [1, -1])
def test_scored_negatives_run_the_way_in_which_all_edges_are_listed(build, way):
    edges = np.stack(np.nonzero(np.triu(np.random.default_rng(0).random((99, 99)) < 0.1, 1)))[::way]
    found = draw(build(edges), edges, 1, scoring=True, ends=negatives.BOTH_ENDS)[..., 0]
    assert (np.sign(found[1] - found[0]) == way).mean() > 0.99


def test_only_a_directed_score_is_trained_against_reversed_edges(build):
    store = build([[0, 1, 2], [1, 2, 0]], num_nodes=6, edge_split=[0, 0, 0])
    for ends in (negatives.TARGET, negatives.EITHER_END):
        found = {*map(tuple, draw(store, [[0], [1]], 200, ends=ends)[:, 0].T)}
        assert ({(1, 0), (2, 1)} <= found) == (ends == negatives.EITHER_END)
        assert not found & {(0, 1), (1, 2), (2, 0)}


@pytest.mark.parametrize("directed", [False, True])
def test_heuristics_count_training_edges_alone(build, directed):
    rng = np.random.default_rng(0)
    edges = rng.integers(25, size=(2, 150))
    edges = edges if directed else np.hstack([edges, edges[::-1]])
    split = np.where(edges.sum(0) % 5 == 0, 2, 0)
    into = np.zeros((25, 25), int)
    into[tuple(edges[::-1, split == 0])] = 1
    a, b = pairs = rng.integers(20, size=(2, 99))
    found = Sampler(build(edges, edge_split=split)).ask(requests.Heuristics(pairs, Split()))
    near = into | into.T
    assert (found["popularity"] == (into.sum(0)[a] + 1) * (into.sum(1)[b] + 1)).all()
    assert (found["common_neighbours"] == (near @ near)[a, b]).all()


def test_a_record_keeps_what_was_once_trained_on_and_refuses_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(split_record, "_PIECE", 2)
    keys = np.array([-8, 2**62, 16, 40, 80, -(2**63)])
    first = SplitRecord(entries_of([Items(0, keys[:4], np.array([0, 2, 1, -1]))], 4, None), 0, 0, 0)
    later = Items(0, keys[[0, 2, 4, 4]], np.array([2, 0, 1, 1]))
    SplitRecord(entries_of([later], 4, first), 7, False, False).write(path := tmp_path / "s.npz")
    whole = path.read_bytes()
    assert len(SplitRecord.read(path).entries) == 4
    refused = 0
    for at in range(0, len(whole), 7):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        try:
            record = SplitRecord.read(path)
        except hg.HalographError as error:
            refused += "damaged" in str(error)
        else:
            assert (record.codes_of(keys).tolist(), record.seed) == ([0, 2, 0, -1, 1, -1], 7)
    assert refused > len(whole) // 14
