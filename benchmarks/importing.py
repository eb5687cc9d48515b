"""`halograph import` against its targets: `python -m benchmarks.importing WORK EXPERIMENT`."""

import argparse
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import scipy.sparse
from pyarrow import csv

import halograph as hg
from benchmarks.graphs import RECIPES, generate
from halograph.partition.borders import readers
from halograph.partition.placement import even_runs
from halograph.partition.plan import Pattern

# A child starts with its parent's peak memory, so it reports its own.
_IMPORT = """
import atexit, re
status = lambda: open("/proc/self/status").read()
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", status())[1]))
from halograph.cli.main import main
main()
"""


def run_import(*arguments: object, fails: bool = False) -> tuple[float, float]:
    """Seconds from command to exit, and the peak resident MiB."""
    command = [sys.executable, "-c", _IMPORT, "import", *map(str, arguments), "--overwrite"]
    start = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE)
    seconds = time.perf_counter() - start
    if bool(done.returncode) != fails:
        sys.exit(f"The import ended with {done.returncode}.")
    return seconds, int(done.stdout.split()[-1]) / 1024


def as_tables(work: Path, name: str, suffix: str) -> list[object]:
    """The arguments that import a generated graph's tables. Those in CSV have string ids."""
    folder, edges, nodes = (
        work / f"{name}{end}" for end in ("", f".edges{suffix}", f".nodes{suffix}")
    )
    if not folder.exists():
        large = RECIPES["large"]
        tenth = replace(large, nodes=large.nodes // 10, pairs=large.pairs // 10)
        generate(RECIPES.get(name, tenth), folder)
    if not nodes.exists():
        ends, x, y, split = (
            np.load(folder / f"{n}.npy", mmap_mode="r") for n in ("edge_index", "x", "y", "split")
        )
        ids, write = pa.array(np.arange(len(x))), pq.write_table
        if suffix == ".csv":
            ids = pc.binary_join_element_wise("node-", ids.cast(pa.string()), "").cast(
                pa.large_string()
            )
            options = csv.WriteOptions(quoting_style="none")
            write = lambda table, path: csv.write_csv(table, path, options)  # noqa: E731
        write(pa.table({"source": ids.take(ends[0]), "target": ids.take(ends[1])}), edges)
        features = {f"f{column}": values for column, values in enumerate(np.ascontiguousarray(x.T))}
        write(pa.table({"id": ids, "label": y, "split": split, **features}), nodes)
    return [edges, "--nodes", nodes, "--label", "label", "--out", work / f"{name}.imported"]


def parquet(work: Path, rounds: int) -> None:
    """`medium`, beside METIS alone cutting it into 128 parts."""
    import pymetis

    arguments, index = as_tables(work, "medium", ".parquet"), pymetis.zero_copy_dtype()
    ends = np.load(work / "medium/edge_index.npy")
    graph = scipy.sparse.csr_array((ends[0] != ends[1], tuple(ends)))
    graph = graph + graph.T
    adjacency = pymetis.CSRAdjacency(graph.indptr.astype(index), graph.indices.astype(index))
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(run_import(*arguments)[0])
        start = time.perf_counter()
        pymetis.part_graph(128, adjacency)
        theirs.append(time.perf_counter() - start)
    ours, theirs = statistics.median(ours), statistics.median(theirs)
    print(f"import {ours:.1f} s, METIS {theirs:.1f} s: {ours / theirs:.2f}")


def streamed(work: Path, rounds: int) -> None:
    """`large` and a tenth of it, from CSV within 2G, and the halo beside that of `large.store`."""
    arguments = [[*as_tables(work, name, ".csv"), "--memory", "2G"] for name in ("tenth", "large")]
    results = np.array([[run_import(*each) for each in arguments] for _ in range(rounds)])
    seconds, peaks = np.median(results[..., 0], 0), results[..., 1].max(0)
    print(f"{seconds[0]:.1f} s and {seconds[1]:.1f} s: {seconds[1] / seconds[0]:.1f}; MiB: {peaks}")
    if not (work / "large.store").exists():
        run_import(work / "large", "--out", work / "large.store")
    for name in ("large.imported", "large.store"):
        store = hg.open(work / name)._store
        graph = Pattern(store.indptr, store.source)
        halos = {n: int(readers(graph, even_runs(store.indptr, n), n).sum()) for n in (2, 8, 32)}
        print(f"Halo rows by workers, cut by {store.origin['partitioner']}: {halos}")


def refusals(work: Path, _: int) -> None:
    header, line = work / "huge.mtx", work / "line.csv"
    header.write_text(
        f"%%MatrixMarket matrix coordinate pattern general\n{10**12} {10**12} 1\n1 2\n"
    )
    with line.open("wb") as file:
        file.writelines(b"1," * 2**19 for _ in range(1024))
    for path in (header, line):
        seconds, peak = run_import(path, "--out", work / "refused", fails=True)
        print(f"{path.name}: {seconds:.1f} s, {peak:.0f} MiB")
        path.unlink()


def main() -> None:
    experiments = {each.__name__: each for each in (parquet, streamed, refusals)}
    parser = argparse.ArgumentParser("python -m benchmarks.importing", description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for graphs, which take up to 15 GB")
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    experiments[args.experiment](args.work, args.rounds)


if __name__ == "__main__":
    main()
