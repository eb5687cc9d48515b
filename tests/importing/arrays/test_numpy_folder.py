import numpy as np
import pytest
from store.contents import edge_index, edge_values, node_values

from halograph import HalographError
from halograph.importing.importer import import_files
from halograph.importing.options import ImportOptions


def load_arrays(folder, options, **arrays):
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    return import_files(folder, folder / "store", options, overwrite=False)


def test_each_file_is_an_argument_of_build(tmp_path):
    nodes = {"x": [[0.5], [1.5], [2.5]], "y": [1, 0, 1], "split": [0, 2, 1]}
    graph = load_arrays(tmp_path, ImportOptions(), edge_index=[[0, 2], [1, 0]], other=[1], **nodes)
    assert edge_index(graph).tolist() == [[0, 2], [1, 0]]
    assert {name: node_values(graph, name) for name in nodes} == nodes
    assert graph._store.origin["notes"] == ["Files left out: other.npy."]


def test_undirected_pairs_do_not_collide_in_32_bits(tmp_path):
    # 61,356 x 70,000 + 67,296 is 2^32 + 20,000.
    edges = np.int32([[61_356, 0, 69_999], [67_296, 20_000, 69_999]])
    options = ImportOptions(undirected=True)
    graph = load_arrays(tmp_path, options, edge_index=edges, edge_attr=[[1], [2], [3]])
    assert edge_index(graph)[0].tolist() == [61_356, 0, 69_999, 67_296, 20_000]
    assert edge_values(graph, "edge_attr") == [[1], [2], [3], [1], [2]]


def test_a_pickled_array_is_refused(tmp_path):
    with pytest.raises(HalographError, match=r"x\.npy .*pickles are never read"):
        load_arrays(tmp_path, ImportOptions(), edge_index=[[0], [1]], x=np.array([{}, {}]))


def test_options_for_tables_are_not_ignored(tmp_path):
    with pytest.raises(HalographError, match="Leave out --label"):
        load_arrays(tmp_path, ImportOptions(label="y"), edge_index=[[0], [1]])
