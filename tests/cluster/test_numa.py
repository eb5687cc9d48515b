"""On a made-up machine of two nodes, each with one of this one's cores."""

import os

import pytest

import halograph as hg
from halograph.cluster import numa

CORES = sorted(os.sched_getaffinity(0))[:2]

pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")


@pytest.fixture(autouse=True)
def two_nodes(tmp_path, monkeypatch):
    files = {f"node{n}/cpulist": f"{core},900-903\n" for n, core in enumerate(CORES)}
    for name, text in (files | {"near/numa_node": "1\n", "unknown/numa_node": "-1\n"}).items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(numa, "NODES", tmp_path)
    monkeypatch.setattr(numa, "PCI_DEVICES", tmp_path)


def test_workers_are_shared_evenly_among_nodes_or_left_free():
    first, second = ({core} for core in CORES)
    assert [numa.cores_for(rank, 4, None) for rank in range(4)] == [first, first, second, second]
    assert numa.cores_for(0, 1, None) is numa.cores_for(0, 3, None) is None
    assert [numa.cores_for(0, 1, card) for card in ("near", "unknown", "no")] == [
        second,
        None,
        None,
    ]


def test_a_job_runs_pinned_and_leaves_the_process_as_it_was(monkeypatch):
    before = os.sched_getaffinity(0)
    monkeypatch.setattr("halograph.cluster.devices.address", lambda _: "near")
    assert hg.launch(os.sched_getaffinity, 0) == {CORES[1]}
    assert os.sched_getaffinity(0) == before
