"""Test scores on public graphs, over several seeds: `python -m benchmarks.accuracy DATA CASE`."""

import argparse
import contextlib
import io
import statistics
import tempfile
from pathlib import Path

import numpy as np

import halograph as hg
from halograph.importing.importer import import_files
from halograph.importing.readers.options import ImportOptions
from halograph.runs.settings import Settings
from halograph.tasks.train import train

GCN = {"model": "gcn", "hidden": 16}
SAGE = {"model": "sage", "hidden": 16}
GAT = {"model": "gat", "hidden": 64, "heads": 8, "lr": 0.005, "epochs": 500}
GAT |= {"dropout": 0.6, "input_dropout": 0.6, "attention_dropout": 0.6}
DEEP = {"model": "gcn", "residual": True, "norm": "layer", "layers": 4, "hidden": 64}
DEEP |= {"dropout": 0.2, "lr": 0.005, "weight_decay": 0.0, "epochs": 500, "metric": "roc_auc"}
CASES = {
    **{f"gcn-{graph}": (graph, GCN) for graph in ("cora", "citeseer", "pubmed")},
    **{f"gat-{graph}": (graph, GAT) for graph in ("cora", "citeseer")},
    "sage-pubmed": ("pubmed", SAGE),
    "sampled-sage-pubmed": ("pubmed", SAGE | {"num_neighbors": "10,10"}),
    "link-cora": ("cora", {"task": "link"}),
    "sampled-link-cora": ("cora", {"task": "link", "num_neighbors": "10,10", "epochs": 30}),
    "gcn-tolokers": ("tolokers", DEEP),
}


def build(folder: Path, seed: int, out: Path) -> None:
    if folder.name != "tolokers":
        options = ImportOptions(nodes=folder / "nodes.parquet", label="label")
        import_files(folder / "edges.csv", out, options, overwrite=False)
        return
    arrays = np.load(folder / "tolokers.npz")  # Each seed takes the next of its public splits.
    split = np.argmax([arrays[f"{name}_masks"][seed] for name in ("train", "val", "test")], axis=0)
    edges = np.hstack([arrays["edges"].T, arrays["edges"].T[::-1]])
    hg.build(out, edges, x=arrays["node_features"], y=arrays["node_labels"], split=split)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with a folder for each graph")
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    print("| Case | Metric | Mean | Each seed |\n|---|---|---|---|")
    for case in args.cases:
        (graph, options), scores = CASES[case], []
        for seed in range(args.seeds):
            with tempfile.TemporaryDirectory() as work, contextlib.redirect_stdout(io.StringIO()):
                build(args.data / graph, seed, Path(work, "store"))
                settings = Settings(seed=seed, split_seed=seed, threads=args.threads, **options)
                summary = train(Path(work, "store"), settings, Path(work, "run"))
            scores.append(100 * summary["test"])
        each = ", ".join(f"{score:.1f}" for score in scores)
        print(
            f"| {case} | {summary['metric']} | {statistics.mean(scores):.1f} | {each} |", flush=True
        )


if __name__ == "__main__":
    main()
