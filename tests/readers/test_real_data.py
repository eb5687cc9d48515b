"""Public graphs against their published counts, if HALOGRAPH_TEST_DATA names their folder."""

import pytest

from halograph.store.importing import ImportOptions, import_files


@pytest.mark.parametrize(
    ("edges", "nodes", "label", "counts"),
    [
        ("cora/edges.csv", "cora/nodes.parquet", "label", (2708, 10_556, 1433, 7)),
        ("formats/snap/wiki-Vote.txt", None, None, (7115, 103_689, 0, 0)),
        ("formats/gephi/got-edges.csv", "formats/gephi/got-nodes.csv", None, (107, 352, 0, 0)),
    ],
)
def test_counts(tmp_path, test_data, edges, nodes, label, counts):
    options = ImportOptions(nodes=nodes and test_data / nodes, label=label)
    graph = import_files(test_data / edges, tmp_path / "store", options, overwrite=False)
    assert (graph.num_nodes, graph.num_edges, graph.num_features, graph.num_classes) == counts
