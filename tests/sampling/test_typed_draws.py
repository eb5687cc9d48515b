"""Samples of typed stores, against a search of the tables themselves."""

import json
from collections import Counter
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch
from sampling import shop
from scipy.stats import chisquare

import halograph as hg
from halograph.cluster import group
from halograph.kernels.draws.runs import draw_ranks
from halograph.sampling import batch, requests, wire
from halograph.sampling.address import Address
from halograph.sampling.epochs import read_hops
from halograph.sampling.remote import RemoteSampler
from halograph.sampling.requests import Neighbourhood
from halograph.sampling.sampler import Sampler
from halograph.sampling.seed_loader import SeedLoader
from halograph.sampling.service import Service
from halograph.splits.nodes import Split
from halograph.store.format import Store
from halograph.store.sets import ALWAYS, FOREVER

TABLES = shop.tables(0)
BY_SET = [[2, 0, 1, -1, 3, 1, 1, 0, 2], [1, 2, 40, 1, 0, 1, -1, 1, 1]]
OPTIONS = {
    "untimed": {"times": None},
    "timed": {},
    "strict": {"strict": True},
    "latest": {"latest": True},
    "by set": {"num_neighbors": BY_SET, "strict": True},
    "all": {"num_neighbors": [-1, -1], "strict": True},
}


@pytest.fixture(scope="module")
def sampler(tmp_path_factory):
    return Sampler(shop.build(tmp_path_factory.mktemp("shop") / "store", TABLES))


def union_of(sets, tables):
    """All nodes and all edges, each in a table whose index is the union's."""
    parts = [tables[each.name].assign(set=number) for number, each in enumerate(sets.nodes)]
    parts = [part if "time" in part else part.assign(time=ALWAYS) for part in parts]
    nodes, edges = pd.concat(parts, ignore_index=True), []
    index = {pair: at for at, pair in enumerate(zip(nodes["set"], nodes["id"], strict=True))}
    for number, each in enumerate(sets.edges):
        name = each.name.removeprefix("rev_")
        is_key, is_reverse = shop.LINKS[name][2] is None, name != each.name
        for row in tables[name].itertuples():
            ends = (row.target, row.source) if is_reverse else (row.source, row.target)
            source, target = index[each.source, ends[0]], index[each.target, ends[1]]
            own, of_ends = getattr(row, "time", ALWAYS), nodes["time"][[source, target]].tolist()
            # Whether an event has it from the start.
            is_innate = is_reverse if is_key else own == ALWAYS and of_ends[0] < of_ends[1]
            stars = getattr(row, "stars", 0)
            edges.append((number, source, target, max(own, *of_ends), is_innate, own, stars))
    columns = ["set", "source", "target", "time", "is_innate", "own_time", "stars"]
    return nodes, pd.DataFrame(edges, columns=columns)


def asking(store, **options):
    """Orders at their own times, and other nodes at several, one of them twice."""
    sets, n_id = store.sets, np.argsort(store.n_id)
    orders = sets.nodes[sets.number_of("order")].first + np.arange(0, 50, 2)
    others = [0, 2, 2, 2, 3, 58, 59, 59, 60, 61, 62]
    times = [5, 3, 9, 9, FOREVER, 7, 8, 11, ALWAYS, 0, 6]
    times = np.append(store.nodes("time")[n_id[orders]], times)
    return replace(Neighbourhood(np.append(orders, others), [3, 2], 7, times=times), **options)


def hops_of(reply):
    """Each hop's counts, and its slice of the edges."""
    counts = np.split(reply["counts"], np.cumsum(reply["num_nodes"][:-2]))
    bounds = np.cumsum([0, *map(sum, counts)])
    return [(own, slice(*bounds[hop : hop + 2])) for hop, own in enumerate(counts)]


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_a_sample_has_what_a_search_of_the_tables_finds(sampler, options):
    request, sets = asking(sampler.store, **options), sampler.store.sets
    reply, (nodes, edges) = sampler.ask(request), union_of(sets, TABLES)
    edges = {name: column.to_numpy() for name, column in edges.items()}
    n_id, e_id, seeds = reply["n_id"], reply["e_id"], len(request.seeds)
    at, own_time = reply.get("seed_time", np.full(len(n_id), FOREVER)), nodes["time"].to_numpy()

    def visible(place):
        is_past = edges["time"] <= at[place]
        if request.strict and at[place] != ALWAYS:
            is_event = own_time[n_id[place]] == at[place]
            is_past &= (edges["time"] < at[place]) | (edges["is_innate"] & is_event)
        return np.flatnonzero(is_past & (edges["target"] == n_id[place]))

    pairs = list(zip(n_id, at, strict=True))
    assert n_id[:seeds].tolist() == request.seeds.tolist()
    assert len(set(pairs)) == len(pairs) - seeds + len(set(pairs[:seeds]))
    assert set(reply["source"]) >= set(range(seeds, len(n_id)))
    assert (reply["node_type"] == nodes["set"][n_id]).all()
    assert (reply["edge_type"] == edges["set"][e_id]).all()
    assert (n_id[reply["source"]] == edges["source"][e_id]).all()
    for place, kind in enumerate(reply["node_type"]):
        seen = visible(place)
        loops = (edges["source"][seen] == n_id[place]).sum()
        assert reply["degrees"][place].tolist() == [len(seen) - loops, loops]
        into = [number for number, each in enumerate(sets.edges) if each.target == kind]
        expected = [(edges["set"][seen] == number).sum() for number in [*into, -1, -1, -1, -1]]
        assert reply["set_degrees"][place].tolist() == expected[: reply["set_degrees"].shape[1]]

    for hop, (counts, span) in enumerate(hops_of(reply)):
        fanouts = np.broadcast_to(request.num_neighbors[hop], len(sets.edges))
        targets, kinds = np.repeat(np.arange(len(counts)), counts), reply["edge_type"][span]
        assert (at[reply["source"][span]] == at[targets]).all()
        assert reply["source"][span].max() < reply["num_nodes"][hop + 1]
        assert reply["edges_of_sets"][hop].tolist() == [(kinds == n).sum() for n in range(9)]
        for place in range(len(counts)):
            all_seen = visible(place)
            for number, fanout in enumerate(fanouts):
                seen, is_own = all_seen[edges["set"][all_seen] == number], targets == place
                is_own &= kinds == number
                drawn = e_id[span][is_own]
                assert len(drawn) == (len(seen) if fanout < 0 else min(fanout, len(seen)))
                assert len(set(drawn) & set(seen)) == len(drawn)
                assert (reply["visible"][span][is_own] == len(seen)).all()
                if request.latest:
                    latest = sorted(edges["time"][seen])[len(seen) - len(drawn) :]
                    assert sorted(edges["time"][drawn]) == latest
        if request.times is not None:
            ages = map(age, at[targets].tolist(), edges["time"][e_id[span]].tolist())
            assert reply["edge_age"][span].tolist() == [*ages]

    if request.times is not None:
        assert (reply["time"] == own_time[n_id]).all()
        assert reply["age"].tolist() == [*map(age, at.tolist(), own_time[n_id].tolist())]
        assert len(set(reply["key"])) == len(set(pairs))
        assert min(reply["key"].min(), reply["edge_key"].min()) >= 0
    for number in (1, 2, 3):
        own = nodes.loc[n_id[reply["node_type"] == number]]
        assert (reply[f"x.{number}"] == np.outer(own["x"], 1 + np.arange(number))).all()
    assert (reply["y.2"] == nodes["y"][n_id[reply["node_type"] == 2]]).all()
    for number in (2, 8):
        own = e_id[reply["edge_type"] == number]
        assert (reply[f"edge_weight.{number}"] == edges["stars"][own]).all()
        assert (reply[f"edge_attr.{number}"][:, 0] == -edges["stars"][own]).all()
        assert (reply[f"edge_time.{number}"] == edges["own_time"][own]).all()


def age(seed_time, time):
    return 0 if time == ALWAYS or seed_time == FOREVER else max(0, seed_time - time)


def with_another_future(tables, time, seed):
    """Rows after `time` are dropped, changed, added and moved, also in front of earlier ones."""
    rng, changed = np.random.default_rng(seed), {}
    added = shop.tables(seed + 100, first_time=time + 1, first_id=1000)

    def mixed(name, is_future):
        past, future = tables[name][~is_future], tables[name][is_future]
        future = future[rng.random(len(future)) < 0.7].copy()
        for column in {"x", "stars"} & set(future):
            future[column] += 1
        if "time" in future:
            future["time"] = rng.integers(time + 1, time + 9, len(future))
        rows = pd.concat([past, future, added[name]], ignore_index=True)
        places = rng.random(len(rows))
        places[: len(past)].sort()
        return rows.iloc[np.argsort(places)]

    for name in shop.SIZES:
        is_dated = name in shop.DATED
        changed[name] = mixed(name, tables[name]["time"] > time) if is_dated else tables[name]
    for name, (source, target, _) in shop.LINKS.items():
        # New rows also point to old ones.
        added[name]["target"] = rng.choice(changed[target]["id"], len(added[name]))
        rows = mixed(name, tables[name].get("time", tables[name]["source"] * 0) > time)
        has_ends = rows["source"].isin(changed[source]["id"])
        changed[name] = rows[has_ends & rows["target"].isin(changed[target]["id"])]
    return changed


@pytest.mark.parametrize("seed", range(4))
def test_no_row_after_a_time_changes_a_bit_of_a_reply_up_to_it(tmp_path, seed):
    tables, time = shop.tables(seed), 3 + seed
    rng, asked = np.random.default_rng(seed), []
    for name in ("customer", "item", "order"):
        for row in tables[name].itertuples():
            if (own := getattr(row, "time", 0)) <= time:
                asked += [(name, row.id, own), (name, row.id, rng.integers(own, time + 1))]

    def replies(store):
        sets, sampler = store.sets, Sampler(store)
        ids = {each.name: store.ids(n).to_pylist() for n, each in enumerate(sets.nodes)}
        seeds = [sets.nodes[sets.number_of(n)].first + ids[n].index(i) for n, i, _ in asked]
        request = Neighbourhood(np.array(seeds), [2, 3, 1], seed, times=np.array(asked)[:, 2])
        request = replace(request, times=request.times.astype(np.int64))
        for options in list(OPTIONS.values())[1:]:
            reply = sampler.ask(replace(request, **options))
            names = np.concatenate([*ids.values()])[reply["n_id"]]
            yield reply | {"n_id": names, "e_id": 0}

    first = shop.build(tmp_path / "first", tables)
    second = shop.build(tmp_path / "second", with_another_future(tables, time, seed))
    assert first.sets.node_ptr != second.sets.node_ptr
    np.testing.assert_equal([*replies(first)], [*replies(second)])


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_a_seeds_sample_does_not_depend_on_the_other_seeds(sampler, options):
    def tree(reply, place, hop=0):
        if hop == 2:
            return reply["n_id"][place], *reply["set_degrees"][place]
        counts, span = hops_of(reply)[hop]
        own = span.start + counts[:place].sum() + np.arange(counts[place])
        keys, sources = reply.get("edge_key", reply["e_id"])[own], reply["source"][own]
        return [*keys], [tree(reply, each, hop + 1) for each in [place, *sources]]

    request = asking(sampler.store, **options)
    together = sampler.ask(request)
    for at in range(len(request.seeds)):
        times = None if request.times is None else request.times[at : at + 1]
        alone = sampler.ask(replace(request, seeds=request.seeds[at : at + 1], times=times))
        assert tree(alone, 0) == tree(together, at)


@pytest.mark.parametrize(("count", "taken"), [(2, 1), (3, 2), (5, 2), (7, 3), (17, 2), (257, 1)])
def test_every_choice_of_edges_is_as_likely(count, taken):
    ids = np.arange(20_000)
    ranks = draw_ranks(np.full_like(ids, count), np.full_like(ids, taken), ids, 5, False)
    found = Counter(map(tuple, np.sort(ranks.reshape(-1, taken)).tolist()))
    assert sorted(found) == list(combinations(range(count), taken))
    assert chisquare([*found.values()]).pvalue > 1e-3


def test_a_draw_does_not_walk_the_edges_of_a_hub():
    ranks = draw_ranks(np.array([2**50]), np.array([1000]), np.array([0]), 5, False)
    assert len(set(ranks)) == 1000
    assert 0.45 < ranks.mean() / 2**50 < 0.55


def test_a_set_has_its_own_range_of_nodes(sampler):
    orders, rows = TABLES["order"], requests.rows_of_set(sampler, 2)
    assert (rows["y"] == orders["y"]).all()
    assert (rows["time"] == orders["time"]).all()
    assert len(set(rows["key"])) == len(orders)
    assert np.bincount(rows["split"]).tolist() == [30, 10, 10]
    assert (sampler.store.n_id[rows["position"]] == 8 + np.arange(50)).all()
    assert requests.ids_of_set(sampler, 3).to_pylist() == TABLES["customer"]["id"].tolist()


def test_a_sample_knows_its_sets(sampler):
    sample = batch.fetch(sampler, asking(sampler.store), torch.device("cpu"))()
    for hop, count in enumerate(sample.num_nodes):
        assert sample.set_sizes.nodes[hop] == sample["node_type"][:count].bincount().tolist()
    for places, kinds in ((sample.nodes_by_set, "node_type"), (sample.edges_by_set, "edge_type")):
        for number, own in enumerate(places):
            assert own.tolist() == (sample[kinds] == number).nonzero().flatten().tolist()
    assert sample.trimmed(0).nodes.keys.equal(sample["key"][: sample.num_nodes[0]])
    assert sample.trimmed(1).edges.keys.equal(sample["edge_key"][sample.num_edges[0] :])
    assert all(hop.indptr.diff().max() <= hop.fanout for hop in sample.hops)


@pytest.mark.parametrize("workers", [1, pytest.param(3, marks=pytest.mark.in_ci)])
def test_an_epoch_has_each_row_once_in_an_order_that_the_given_one_does_not_change(
    run, sampler, workers
):
    path, request = sampler.store.path, asking(sampler.store)

    def check():
        def epoch(order, number=0, **options):
            seeds, times = request.seeds[order], request.times[order]
            options = {"num_neighbors": [2], "batch_size": 7, "shuffle": True} | options
            loader, found = SeedLoader(Sampler(Store(path)), seeds, times=times, **options), []
            for sample, given in loader._batches(number, 0):
                rows, own = given["input_id"].cpu().numpy(), slice(sample.num_nodes[0])
                assert sample["n_id"][own].tolist() == seeds[rows].tolist()
                assert sample["seed_time"][own].tolist() == times[rows].tolist()
                drawn = sample["e_id"].cpu().split(sample.hops[0].indptr.diff().tolist())
                found += zip(seeds[rows], times[rows], map(torch.Tensor.tolist, drawn), strict=True)
            return found

        order = np.arange(len(request.seeds))
        assert group.all_gather([len(epoch(order))]).sum() == len(order)
        assert epoch(order) == epoch(order[::-1]) != epoch(order, 1)
        if workers == 1:
            assert sorted(epoch(order)) != sorted(epoch(order, 1))
            assert sorted(epoch(order, fixed=True)) == sorted(
                epoch(order, 1, fixed=True, batch_size=4)
            )

    run(check, workers=workers)


def test_pygs_dict_of_fanouts(sampler):
    sets = sampler.store.sets
    given = dict(zip(sets.edge_types, map(list, zip(*BY_SET, strict=True)), strict=True))
    assert read_hops(dict(reversed(given.items())), sets) == BY_SET
    for wrong, message in [
        (given | {("order", "bye", "customer"): [1, 1]}, "nearest is .'order', 'by', 'customer'"),
        (given | {("order", "by", "customer"): [1]}, "as many layers"),
        (dict([*given.items()][1:]), "lacks the edge type .'order', 'by'"),
    ]:
        with pytest.raises(hg.HalographError, match=message):
            read_hops(wrong, sets)


def test_a_remote_sampler_gives_the_same_bits_and_refuses_what_is_wrong(sampler):
    request, store = asking(sampler.store), sampler.store
    with Service(Sampler(store, 10**6), Address.read("127.0.0.1:0"), None) as service:
        remote = RemoteSampler([str(service.address)], 30, store.fingerprint)
        assert remote.metadata == replace(sampler.metadata, most_bytes=10**6)
        nobody = {"seeds": request.seeds[:0], "times": request.times[:0]}
        for options in (*OPTIONS.values(), nobody):
            asked = replace(request, **options)
            found, expected = remote.ask(asked), sampler.ask(asked)
            assert found.keys() == expected.keys()
            for name, array in expected.items():
                np.testing.assert_array_equal(found[name], array, strict=True)
        np.testing.assert_equal(requests.rows_of_set(remote, 2), requests.rows_of_set(sampler, 2))
        many = {"seeds": np.full(300, 2), "times": np.arange(300), "num_neighbors": [-1] * 3}
        for wrong, message in [
            (replace(request, times=request.times[1:]), "Each seed needs one time"),
            (replace(request, times=None, strict=True), "need times"),
            (replace(request, num_neighbors=[[1, 2]]), "one for each set"),
            (replace(request, weighted=True), "by edge weight"),
            (replace(request, split=Split()), "held out"),
            (replace(request, both_ways=True), "typed graph"),
            (replace(request, **many), "--max-reply"),
            (requests.NodeRange(0, 3, 0, node_set=0), "no nodes 0 to 3"),
            (requests.Names(0, 0, 4), "no set of nodes"),
            (requests.Structure(Split()), "typed graph"),
        ]:
            with pytest.raises(hg.HalographError, match=message):
                remote.ask(wrong)

    good = json.loads(wire.write_request(request, ""))
    for change in [
        *({"times": times} for times in ([1.5], [2**63], [[1]], 3, "")),
        *({"num_neighbors": n} for n in ([[1.5]], [[-2]], [[[1]]], [[2**70]])),
        *({"strict": 1}, {"latest": None}),
    ]:
        with pytest.raises(hg.HalographError, match="malformed"):
            wire.read_request(json.dumps(good | change).encode(), "")


def test_times_are_refused_where_the_store_has_none(tmp_path):
    sampler, seeds = Sampler(shop.build(tmp_path / "store", TABLES, None)), np.array([9])
    assert "key" not in sampler.ask(Neighbourhood(seeds, [2], 0))
    for options in ({"times": seeds}, {"latest": True}):
        with pytest.raises(hg.HalographError, match="has no times"):
            sampler.ask(Neighbourhood(seeds, [2], 0, **options))


def test_ages_of_dates_are_days(tmp_path):
    store = shop.build(tmp_path / "store", TABLES, "date")
    times = TABLES["order"]["time"].to_numpy()[:1] + 36 * 3600 * 10**6
    assert Sampler(store).ask(Neighbourhood(np.array([8]), [0], 0, times=times))["age"] == [1.5]
