import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from halograph.partition import borders
from halograph.partition.costs import Costs, Measured
from halograph.partition.placement import Placer, sizes
from halograph.partition.plan import Pattern, make_plan
from halograph.partition.selection import Selection
from halograph.partition.trend import Trend

NODES, BLOCKS = 4000, np.arange(0, 4001, 200)


def communities(seed=0, strays=0):
    """One community a block, ever denser. `strays` nodes lie in the wrong half of the order."""
    rng = np.random.default_rng(seed)
    target = (NODES * rng.random(60_000) ** 0.5).astype(int)
    source = target // 200 * 200 + rng.integers(0, 200, len(target))
    source[::20] = rng.integers(0, NODES, len(source[::20]))
    place = np.arange(NODES)
    early, late = 1700 + np.arange(strays), 3900 + np.arange(strays)
    place[early], place[late] = late, early
    entries = (np.ones(len(target)), (place[target], place[source]))
    matrix = scipy.sparse.csr_array(entries, (NODES, NODES))
    return Pattern(matrix.indptr.astype(np.int64), matrix.indices)


def cut_edges(graph, owner):
    return (np.repeat(owner, np.diff(graph.indptr)) != owner[graph.columns]).sum()


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.integers(2, 9), st.integers(0, 99), st.sampled_from([1e-9, 1, 2**30]))
def test_predicted_times_come_out_even_at_any_scale_of_costs(workers, seed, scale):
    rng, placer = np.random.default_rng(seed), Placer(communities(), workers)
    speed = rng.uniform(0.5, 2, workers)
    costs = Costs(20 * scale, rng.uniform(0.5, 2, 20) * scale, scale, speed, BLOCKS)
    owner = placer.place(costs)
    times = costs.times(placer.degree, owner, placer.messages(owner))
    assert times.max() < 1.03 * times.mean()


def test_a_fast_worker_gets_no_more_than_its_memory_holds():
    placer = Placer(communities(), 3)
    costs, size = Costs(20, np.ones(20), 0, np.array([1, 9, 1]), BLOCKS), sizes(placer.degree)
    owner = placer.place(costs, np.array([1, 0.4, 1]) * size.sum())
    assert 0.39 < size[owner == 1].sum() / size.sum() <= 0.4
    times = costs.times(placer.degree, owner, np.zeros(3))
    assert times[0] == pytest.approx(times[2], rel=0.02)


def test_refining_brings_stray_nodes_home():
    graph = communities(strays=8)
    owner = Placer(graph, 2).place(Costs.guess(BLOCKS, 2))
    runs = np.sort(owner)
    assert (owner[1700:1708].tolist(), owner[3900:3908].tolist()) == ([1] * 8, [0] * 8)
    assert cut_edges(graph, owner) < cut_edges(graph, runs)


def test_estimated_messages_bound_the_true_ones():
    graph = communities()
    owner = Placer(graph, 4).place(Costs.guess(BLOCKS, 4))
    owns = (Selection(graph.indptr, np.flatnonzero(owner == worker)) for worker in range(4))
    true = np.array(
        [
            make_plan(Pattern(own.indptr, own.entries(graph.columns)), owner, worker, 4).counts
            for worker, own in enumerate(owns)
        ]
    )
    estimate = borders.estimated_messages(graph, borders.reversed_edges(graph), owner, 4)
    ratio = estimate / (true.sum(0) + true.sum(1))
    assert 1 <= ratio.min() <= ratio.max() < 1.3


def test_fitting_finds_speeds_and_the_costs_of_blocks():
    placer = Placer(communities(), 2)
    degree, owner = placer.degree, (np.arange(NODES) >= 2400).astype(np.int16)
    speed, edge = np.array([1.5, 0.5]), np.where(np.arange(20) < 12, 1e-7, 3e-7)
    messages = placer.messages(owner)
    measured = Measured(
        5e-6 * np.bincount(owner) / speed,
        np.bincount(owner, degree * np.repeat(edge, 200)) / speed,
        1e-6 * messages,
    )
    costs = Costs.guess(BLOCKS, 2).fitted(measured, degree, owner, messages)
    np.testing.assert_allclose([costs.node, costs.message, *costs.speed], [5e-6, 1e-6, *speed])
    np.testing.assert_allclose(costs.edge, edge)
    np.testing.assert_allclose(costs.times(degree, owner, messages), np.sum(measured, axis=0))


def first_move(times, steps_left=np.inf, trend=None):
    """The step after which a move is called for, given busy times [steps, workers]."""
    trend = trend or Trend()
    for step, busy in enumerate(np.asarray(times, float), 1):
        trend.add(Measured(busy, 0 * busy, 0 * busy))
        if trend.evidence(steps_left):
            return step
    return None


@pytest.mark.parametrize("workers", [2, 16])
@pytest.mark.parametrize("seed", range(3))
def test_noise_and_spikes_move_nothing(workers, seed):
    rng = np.random.default_rng(seed)
    times = rng.lognormal(0, 0.08, (200, workers)) * rng.lognormal(0, 0.3, (200, 1))
    times[rng.random(times.shape) < 0.03] *= 3
    assert first_move(times) is None


def test_a_large_imbalance_moves_soon_and_a_small_one_once_it_has_cost_enough():
    assert first_move([[1, 1]] * 50 + [[1, 2]] * 20) in range(53, 57)
    assert first_move([[1, 1]] * 50 + [[1, 1.15]] * 100) in range(70, 100)
    assert first_move([[1, 1.15]] * 100) in range(12, 20)
    assert first_move([[1, 1.04]] * 300) is None


def test_bursts_of_noise_do_not_keep_it_moving():
    trend, share, moves = Trend(), 0.5, 0
    for step in range(600):
        slowness = 2 if step % 12 < 4 else 1
        busy = np.array([1 - share, share * slowness])
        trend.add(Measured(busy, 0 * busy, 0 * busy))
        if trend.evidence():
            share, moves = 1 / (1 + slowness), moves + 1
            trend.moved(0.5)
    assert 2 <= moves <= 20  # Following every burst would take 100.


def test_caution_after_a_vain_search_wears_off():
    def steps_to_react(calm):
        trend = Trend()
        for _ in range(3):
            trend.gave_up()
        return first_move([[1, 1]] * calm + [[1, 2]] * 100, trend=trend) - calm

    assert steps_to_react(30) > 15
    assert steps_to_react(400) < 6


def test_a_move_that_cannot_be_repaid_is_not_made():
    assert first_move([[1, 2]] * 20, steps_left=3) is None
    dear = Trend()
    dear.moved(20.0)
    assert first_move([[1, 1]] * 100 + [[1, 2]] * 100, trend=dear) in range(130, 160)
