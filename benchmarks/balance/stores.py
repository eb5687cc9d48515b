"""The store that an experiment runs on."""

import sys
from pathlib import Path

import halograph as hg
from benchmarks.graphs import RECIPES, adopt
from benchmarks.inputs import ensure_form, ensure_graph


def ensure_store(graph: str, work: Path) -> Path:
    """`graph` is a name under `work`, the path of a store, or that of a SNAP edge list."""
    work.mkdir(parents=True, exist_ok=True)
    path = Path(graph)
    if (path / "manifest.json").is_file():
        return path
    if path.is_file():
        return _from_edge_list(path, work)
    if graph in RECIPES or (work / graph / "edge_index.npy").is_file():
        ensure_graph(work / graph)
        return ensure_form(work / graph, "store")
    if (work / f"{graph}.store").is_dir():
        return work / f"{graph}.store"
    sys.exit(f"{graph} is no store, no edge list, and none of {', '.join(RECIPES)}.")


def require_features(store: Path) -> None:
    graph = hg.open(store)
    if not (graph.num_features and graph.num_classes):
        sys.exit(f"{store} lacks features or labels. Pass its edge list, which gets random ones.")


def _from_edge_list(path: Path, work: Path) -> Path:
    name = path.name.split(".")[0]
    # Where each data set has a folder, the files in them tend to share one name.
    folder = work / (path.resolve().parent.name if name == "edges" else name)
    if not folder.exists():
        adopt(path, folder)
    return ensure_form(folder, "store")
